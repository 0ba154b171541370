import os
import sys

import pytest

from tests.isolation import run_python

FORK = """
import gc, os, signal, sys
from modelyard import ModelyardError, build_pipeline

pipe = build_pipeline(model=sys.argv[1], device="cpu", threads=2, max_new_tokens=4)
expected = pipe(["fox", "dog"])
stream = pipe.stream_generate("fox", min_new_tokens=50, max_new_tokens=50)
next(stream)

def refused(use):
    try:
        use()
    except ModelyardError as error:
        return "forked" in str(error)

if os.fork() == 0:
    signal.alarm(60)  # a hang becomes a failure, and leaves no process behind
    exec(sys.argv[2])
    sys.exit()  # through the interpreter's own clean-up
print(os.wait()[1], pipe(["fox", "dog"]) == expected)
"""
IN_THE_CHILD = {
    "exit": "pass",
    "use": "assert all(map(refused, [lambda: pipe('a'), lambda: list(stream), lambda: pipe.model.logits([1])]))",
    "close": "pipe.close(); del pipe, stream; gc.collect()",
    "rebuild": "pipe = build_pipeline(config=pipe.config); assert pipe(['fox', 'dog']) == expected; pipe.close()",
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("action", IN_THE_CHILD)
def test_a_fork_after_loading_never_hangs(tiny_llama, action):
    assert run_python(FORK, tiny_llama, IN_THE_CHILD[action]) == "0 True"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_levels_off_over_texts_of_random_length(tiny_llama):
    code = """
        import mmap, random, sys
        from pathlib import Path
        from modelyard import build_pipeline

        pipe = build_pipeline(model=sys.argv[1], device="cpu", threads=1, max_new_tokens=3)
        lengths = random.Random(0)
        for count in (300, 1000):
            for _ in pipe("#" * lengths.randint(1, 250) for _ in range(count)):
                pass
            print(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    """
    warm, later = map(int, run_python(code, tiny_llama).split())
    assert later - warm < 8 << 20
