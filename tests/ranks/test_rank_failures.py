import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelyard import build_pipeline
from modelyard.errors import ModelError, PipelineError
from modelyard.models.backends.ranks import process
from tests.isolation import started_python
from tests.ranks.toy_pipelines import Failing, assert_gone, processes_of
from tests.server.harness import eventually


@pytest.fixture(scope="module")
def pipe():
    with Failing(device="cpu") as pipe:
        yield pipe


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exit", "Rank 1 exited with status 3"),
        ("raise", "Rank 1 failed: ZeroDivisionError"),
        ("sleep", r"Rank 1 \(at \S+toy_pipelines.py:\d+\) gave no answer in 1.5 seconds"),
        ("block", r"Rank 1 \(frozen\) gave no answer"),
    ],
)
def test_the_rank_at_fault_is_named_and_the_next_call_works(pipe, monkeypatch, fault, message):
    assert pipe("nothing") == 2
    pids = pipe.ranks.pids
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.2 if fault == "raise" else 60)
    monkeypatch.setattr(pipe.ranks, "_timeout", 1.5 if "no answer" in message else 250)
    start = time.monotonic()
    with pytest.raises(ModelError, match=f"^{message}"):
        pipe(fault)
    assert time.monotonic() - start < 60
    assert_gone(pids)


def test_a_rank_that_stops_reading_within_a_message_is_named(monkeypatch):
    monkeypatch.setattr(Failing, "rank_timeout", 1)
    with Failing(device="cpu") as pipe:
        pids = pipe.ranks.pids
        os.kill(pids[1], signal.SIGSTOP)
        with pytest.raises(ModelError, match=r"^Rank 1 \(frozen\) gave no answer"):
            pipe("x" * 20_000_000)
        assert_gone(pids)


def test_ctrl_c_stops_the_ranks_and_close_stops_a_hung_call_and_what_a_rank_started(pipe, tmp_path):
    def interrupt(thread):
        eventually((tmp_path / "first").exists)
        signal.pthread_kill(thread, signal.SIGINT)

    assert list(pipe.stream_generate("nothing")) == [2]
    pids = pipe.ranks.pids
    threading.Thread(target=interrupt, args=[threading.get_ident()]).start()
    with pytest.raises(KeyboardInterrupt):
        pipe(f"mark {tmp_path}/first")
    assert_gone(pids)

    pipe("spawn")
    pids = pipe.ranks.pids
    assert len(processes_of(pids)) == 3
    with ThreadPoolExecutor(1) as pool:
        hung = pool.submit(pipe, f"mark {tmp_path}/second")
        eventually((tmp_path / "second").exists)
        pipe.close()
        with pytest.raises(PipelineError, match="closed"):
            hung.result(60)
    assert_gone(pids)


def test_a_rank_that_cannot_load_is_named_and_none_stays(tmp_path):
    with pytest.raises(ModelError, match=r"Rank 1 failed: OSError: cannot load with .*'precision': 'fp16'") as caught:
        build_pipeline(model=tmp_path, type=Failing, precision="fp16", device="cpu")
    assert "_instantiate_one" in str(caught.value.__cause__)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rank ")]


def test_a_killed_parent_leaves_no_rank_even_one_stuck_in_native_code():
    code = """
        from tests.ranks.toy_pipelines import Failing
        pipe = Failing(device="cpu")
        print(*pipe.ranks.pids, flush=True)
        pipe("block")
    """
    with started_python(code, cwd=Path(__file__).parents[2]) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        assert parent.stderr.readline() == "blocked\n"
        assert len(processes_of(pids)) == 2
        os.kill(parent.pid, signal.SIGKILL)
        assert_gone(pids)
