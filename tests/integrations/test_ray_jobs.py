"""Jobs on a real Ray, which keeps to loopback."""

import ipaddress
import json
import os
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError
from modelyard.integrations.ray import map_pipeline, start_local
from modelyard.integrations.ray.cluster import connect, import_ray, loopback_only
from modelyard.registry import PIPELINES
from tests.isolation import restored_registries  # noqa: F401
from tests.onnx_files import graphs

ray = import_ray()
pytest.importorskip("ray.data")
NODE = {"num_cpus": 1, "object_store_memory": 100 * 2**20}


@pytest.fixture(scope="module", autouse=True)
def _own_ray_files():
    # pytest's folders have names too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture
def witness(tmp_path):
    yield {
        "task": "witness",
        "imports": [str(Path(__file__).with_name("ray_toys.py"))],
        "pipeline": {"folder": str(tmp_path)},
    }
    (tmp_path / "go").touch()
    sys.modules.pop("ray_toys", None)


def logged(folder, name):
    return (folder / name).read_text().splitlines() if (folder / name).exists() else []


def waiting_workers(folder, count, running):
    deadline = time.monotonic() + 240
    while len(pids := set(logged(folder, "waiting"))) < count:
        assert running()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return sorted(map(int, pids))


@contextmanager
def command(folder, config, lines, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "in.jsonl").write_text("".join(f"{line}\n" for line in lines))
    arguments = [sys.executable, "-m", "modelyard", "run", "config.json", "-i", "in.jsonl", "-o", "out.jsonl", *flags]
    with Popen(arguments, cwd=folder, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def records(folder):
    return list(map(json.loads, logged(folder, "out.jsonl")))


def test_a_bare_ray_flag_starts_a_ray_that_keeps_to_loopback_and_ends_with_the_command(witness, tmp_path):
    import psutil  # it comes with Ray

    lines = ['"wait"', "{broken", '"bad"', '{"a": [1, 2.5]}', '[{"role": "user", "content": "Hi"}]']
    with command(tmp_path, witness, lines, "--ray", "--actors", "1") as process:
        waiting_workers(tmp_path, 1, lambda: process.poll() is None)
        driver = psutil.Process(process.pid)
        family = {member.pid: member for member in [driver, *driver.children(recursive=True)]}
        sockets = [each for each in psutil.net_connections() if each.pid in family]
        [raylet] = [member for member in family.values() if member.name() == "raylet"]
        assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        assert not [child for child in driver.children() if "dashboard.py" in " ".join(child.cmdline()[:3])]
        (tmp_path / "go").touch()
        out, err = process.communicate()

    hosts = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts
    assert all(host.is_loopback for host in hosts), hosts
    assert (process.returncode, out) == (3, ""), err
    assert "Traceback" not in err
    assert [record.get("result", {}).get("echo") for record in records(tmp_path)] == [
        "wait",
        None,
        None,
        *map(json.loads, lines[3:]),
    ]
    assert records(tmp_path)[2]["error"] == "No good."
    _, alive = psutil.wait_procs(family.values(), timeout=60)
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("address", ["host", "ray://127.0.0.1:10001", "127.0.0.1:port", "127.0.0.1:1/x", ""])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        connect(address)


def test_an_address_with_no_cluster_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match=r"Cannot join .* refused"):
            connect(f"127.0.0.1:{closed.getsockname()[1]}")


class TestOnTwoNodes:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def cluster():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            with loopback_only():
                cluster.add_node(include_dashboard=False, resources={"TPU": 0}, **NODE)
                cluster.add_node(resources={"TPU": 0}, **NODE)
            with connect(cluster.address):
                yield cluster
        finally:
            cluster.shutdown()

    def test_mistakes_are_raised_before_the_job(self, witness, tiny_llama):
        dataset = ray.data.from_items([{"text": "a", "error": 1}])
        columns = {"input_column": "text", "error_column": "fault"}
        for config, keywords, message in [
            (witness, {"input_column": "txt"}, "Did you mean 'text'"),
            (witness, {"input_column": "text"}, "Give error_column another name"),
            (witness, columns | {"actors": 0}, "actors"),
            (witness, columns | {"rows_per_call": 0}, "rows_per_call"),
            (witness, columns | {"actors": 3}, "room for 2"),
            (witness, columns | {"num_gpus": 1}, "room for 0"),
            ({"model": tiny_llama, "pipeline": {"top_kk": 1}}, columns, "Did you mean 'top_k'"),
        ]:
            with pytest.raises(ConfigError, match=message):
                map_pipeline(dataset, config, **keywords)
        with pytest.raises(ConfigError, match="none to read"):
            map_pipeline(ray.data.range(4), witness, input_column="id", actors=2)
        with pytest.raises(ConfigError, match=r"ray\.data\.Dataset, not list"):
            map_pipeline(["a"], witness, input_column="text")
        with pytest.raises(ConfigError, match="connected to Ray already"):
            start_local()

    def test_results_equal_the_pipelines_own_with_a_class_that_no_worker_can_import(self, tiny_llama):
        @PIPELINES.register_module("text-generation", "loud")
        class Loud(PIPELINES.get("text-generation", "text-generation")):
            def postprocess(self, outputs, **_):
                return super().postprocess(outputs) | {"loud": True}

        config = {"task": "text-generation", "model": tiny_llama, "pipeline": {"type": "loud", "max_new_tokens": 4}}
        texts = ["Once upon", None, "a time", "there"]
        dataset = ray.data.from_items([{"id": number, "text": text} for number, text in enumerate(texts)])
        rows = sorted(map_pipeline(dataset, config, input_column="text").take_all(), key=lambda row: row["id"])
        with build_pipeline(config=config) as pipe:
            assert [row["result"] for row in rows] == [text and pipe(text) for text in texts]
        assert [row["text"] for row in rows] == texts
        assert [row["error"] is None for row in rows] == [True, False, True, True]

    def test_a_graph_gives_lists_of_numbers_its_own_types(self, tmp_path):
        graph = "(float[n, 2] x, int32[n] k) => (float[n, 2] y, int32[n] m) { y = Mul(x, x) m = Neg(k) }"
        config = {"model": graphs.write(tmp_path / "net.onnx", graph)}
        dataset = ray.data.from_items([{"feeds": {"x": [[0.5, 3.0]], "k": [7]}}])
        [row] = map_pipeline(dataset, config, input_column="feeds").take_all()
        assert (row["result"], row["error"]) == ({"y": [[0.25, 9.0]], "m": [-7]}, None)

    @pytest.mark.large
    def test_a_row_that_kills_every_worker_is_recorded(self, witness):
        dataset = ray.data.from_items([{"text": text} for text in ("a", "crash", "b")], override_num_blocks=1)
        rows = map_pipeline(dataset, witness, input_column="text").take_all()
        assert [row["result"] and row["result"]["echo"] for row in rows] == ["a", None, "b"]
        assert "died 2 times on this input" in rows[1]["error"]

    def test_the_command_resumes_and_a_killed_worker_loses_and_doubles_nothing(self, cluster, witness, tmp_path):
        texts = [f"wait {number}" if number >= 100 else str(number) for number in range(200)]
        (tmp_path / "go").touch()
        with command(tmp_path, witness, map(json.dumps, texts)) as process:
            assert process.wait() == 0
        (tmp_path / "out.jsonl").write_text("\n".join(logged(tmp_path, "out.jsonl")[:11])[:-9])
        for name in ("go", "loads", "runs", "waiting"):
            (tmp_path / name).unlink()

        with command(tmp_path, witness, map(json.dumps, texts), "--ray", cluster.address) as process:
            victim, _ = waiting_workers(tmp_path, 2, lambda: process.poll() is None)
            os.kill(victim, signal.SIGKILL)
            waiting_workers(tmp_path, 3, lambda: process.poll() is None)
            (tmp_path / "go").touch()
            _, err = process.communicate()
        assert process.returncode == 0, err
        assert [(record["input"], record["result"]["echo"]) for record in records(tmp_path)] == [(t, t) for t in texts]
        assert set(logged(tmp_path, "runs")) == set(texts[10:])
        assert {(record["result"]["threads"], record["result"]["gpus"]) for record in records(tmp_path)[10:]} == {
            (1, "")
        }
        loads = logged(tmp_path, "loads")
        assert len(loads) == len(set(loads)) == 4  # the trial, two actors, and one in the victim's place

    def test_the_command_gives_up_on_a_row_that_kills_every_worker_for_now(self, cluster, witness, tmp_path):
        with command(tmp_path, witness, ['"a"', '"crash"', '"b"'], "--ray", cluster.address) as process:
            _, err = process.communicate()
        assert process.returncode == 3, err
        first, crashed, last = records(tmp_path)
        assert (first["result"]["echo"], crashed["retry"], last["result"]["echo"]) == ("a", True, "b")
        assert "died 2 times on this input" in crashed["error"]

    def test_a_lost_node_loses_and_doubles_nothing(self, cluster, witness, tmp_path):
        """It is the last test, since it leaves one node."""
        texts = [f"wait {number}" if number >= 40 else str(number) for number in range(80)]
        dataset = ray.data.from_items([{"text": text} for text in texts], override_num_blocks=16)
        job = map_pipeline(dataset, witness, input_column="text", actors=2, rows_per_call=5)
        with ThreadPoolExecutor() as threads:
            rows = threads.submit(job.take_all)
            try:
                waiting_workers(tmp_path, 2, lambda: not rows.done())
                cluster.remove_node(*cluster.worker_nodes)
            finally:
                (tmp_path / "go").touch()
        assert sorted(row["result"]["echo"] for row in rows.result()) == sorted(texts)
        assert len(logged(tmp_path, "loads")) == 4
