"""Wherever in the engine Ctrl-C lands, other threads can go on using the pipeline."""

import itertools
import sys
import threading
from pathlib import Path

from tests.generation.helpers import load

FILES = {"engine.py", "threading.py", "graph_decoder.py", "prefixes.py"}
PROMPT = "Once upon a time there was a small house by the sea, and in it lived a cat"


def is_interrupted(work, place):
    """Python delivers a signal as a function starts, or as a built-in one returns. This takes the `place`-th chance."""
    chances = itertools.count()

    def deliver(frame, event, _):
        if event in ("call", "c_return") and Path(frame.f_code.co_filename).name in FILES and next(chances) == place:
            raise KeyboardInterrupt

    sys.setprofile(deliver)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(chances) > place


def test_another_thread_gets_the_right_tokens_afterwards(tiny_llama):
    pipe = load(tiny_llama, max_new_tokens=4, eos_token_id=[])
    expected = pipe(PROMPT)["token_ids"]

    def start_and_drop_a_stream():
        stream = pipe.stream_generate(PROMPT, max_new_tokens=40)
        next(stream)
        stream.close()

    results, place = [], 0
    while is_interrupted(start_and_drop_a_stream, place):
        place += 1
        thread = threading.Thread(target=lambda: results.append(pipe(PROMPT)["token_ids"]), daemon=True)
        thread.start()
        thread.join(20)
        assert results == [expected] * place
    assert place > 50
