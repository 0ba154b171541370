import asyncio
import gc
import json
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, DeviceError, InputError, ModelyardWarning, PipelineError
from modelyard.models.backends.ranks.group import place
from modelyard.pipelines import DistributedPipeline
from modelyard.runtime.devices import CPU, Device
from tests.ranks.toy_pipelines import Summing, assert_gone


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("summing")
    (folder / "unit.txt").write_text("1")
    config = {"model": {"type": "toy", "language": "zh", "gain": 10}, "megatron": {"world_size": 3}}
    (folder / "configuration.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def pipe(folder):
    before = dict(os.environ), multiprocessing.get_start_method(allow_none=True)
    with ThreadPoolExecutor(1) as pool:  # the ranks outlive the thread that asked for them
        pipe = pool.submit(build_pipeline, model=folder, type=Summing, world_size=2, device="cpu").result()
    assert before == (dict(os.environ), multiprocessing.get_start_method(allow_none=True))
    with pipe:
        yield pipe


def sums(results):
    return [result["sum"] for result in results]


def test_plain_calls_lists_and_batches(pipe):
    assert (pipe.world_size, pipe.device) == (2, "cpu")
    assert pipe(1, offset=5) == {"sum": 35, "rows": 1}
    assert sums(pipe(iter([1, 2]))) == [30, 60]
    assert pipe([1, 2, 3], batch_size=3) == [{"sum": 30 * n, "rows": 3} for n in (1, 2, 3)]
    assert asyncio.run(pipe.acall(2))["sum"] == 60
    with pytest.raises(ConfigError, match="Did you mean 'offset'"):
        pipe(1, ofset=1)


def test_a_bad_input_fails_alone_and_the_ranks_stay(pipe):
    pids = pipe.ranks.pids
    first, bad, last = pipe([1, -1, 2], batch_size=3, on_error="return")
    assert sums([first, last]) == [30, 60]
    assert (type(bad), str(bad)) == (InputError, "Input 1: The number is negative.")
    with pytest.raises(InputError, match="picklable"):
        pipe.forward(lambda: 0)
    assert pipe.ranks.pids == pids


def test_streams_and_calls_interleave_across_threads(pipe):
    def work(n):
        return sums(pipe.stream_generate(n)), pipe(n)["sum"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [([0, 30 * n, 60 * n], 30 * n) for n in range(8)]


def test_a_dropped_stream_ends_in_every_rank(pipe, folder):
    for mark in folder.glob("ended-*"):
        mark.unlink()
    stream = pipe.stream_generate(1, chunks=10**9)
    assert sums([next(stream), next(stream)]) == [0, 30]
    assert not list(folder.glob("ended-*"))
    del stream
    assert sorted(mark.name for mark in folder.glob("ended-*")) == ["ended-0", "ended-1"]
    assert pipe(1)["sum"] == 30


def test_every_socket_of_the_ranks_is_on_loopback(pipe):
    links = {str(link.readlink()) for pid in pipe.ranks.pids for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6", "udp", "udp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    addresses = {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in links}
    assert addresses
    assert addresses <= {"0100007F", "00000000000000000000000001000000"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_ranks_alone(pipe):
    pids = pipe.ranks.pids
    if (child := os.fork()) == 0:
        try:
            pipe(1)
        except PipelineError:
            pipe.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (pipe(1)["sum"], pipe.ranks.pids) == (30, pids)


def test_a_copy_has_ranks_of_its_own_which_go_when_it_is_dropped(pipe):
    copy = pickle.loads(pickle.dumps(pipe))
    stream = copy.stream_generate(1, chunks=10**9)
    assert (next(stream)["sum"], copy(1)["sum"], pipe(1)["sum"]) == (0, 30, 30)
    pids = copy.ranks.pids
    assert set(pids).isdisjoint(pipe.ranks.pids)
    del copy, stream
    gc.collect()
    assert_gone(pids)


def test_what_cannot_work_is_refused_before_any_rank_starts(folder, monkeypatch):
    class Local(Summing):
        pass

    with pytest.raises(ConfigError, match="top level of a module"):
        Local(folder)
    with pytest.raises(ConfigError, match="must define the class method _instantiate_one"):
        DistributedPipeline(folder)
    with pytest.raises(ConfigError, match="'world_size' is 0"):
        Summing(folder, world_size=0)
    with pytest.raises(ConfigError, match=r"no use for 'model\.precision'"):
        build_pipeline(model=folder, type=Summing, precision="int8")
    monkeypatch.setenv("MODELYARD_RANK_TIMEOUT", "soon")
    with pytest.raises(ConfigError, match="Give seconds"):
        Summing(folder)


def test_each_rank_needs_a_gpu_and_only_auto_falls_back():
    second = Device("cuda", 1)
    assert [place(None, 2, 0), place(CPU, 2, 4), place(None, 2, 2)] == [CPU, CPU, Device("cuda")]
    assert place(second, 2, 3) == second
    with pytest.raises(DeviceError, match="need 3 GPUs, and torch sees 2"):
        place(second, 2, 2)
    with pytest.warns(ModelyardWarning, match="Running on the CPU"):
        assert place(None, 2, 1) == CPU


def test_the_manual_s_example_runs_quietly_as_a_script_with_no_main_guard(tmp_path):
    page = (Path(__file__).parents[2] / "docs/ranks.md").read_text(encoding="utf-8")
    module, script = re.findall(r"^```python\n(.*?)^```", page.partition("## Your own")[2], re.M | re.S)
    (tmp_path / "sharded_scores.py").write_text(module)
    (tmp_path / "script.py").write_text(script + "import sys; print('torch' in sys.modules)")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.stdout, done.stderr) == ("False\n", "")
