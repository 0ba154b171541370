import os
import sys

import pytest

from modelyard.runtime.resources import default_threads
from tests.isolation import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="affinity and control groups are Linux's")

V1 = {"cpu/job/cpu.cfs_period_us": "100000\n"}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def _eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))


@pytest.mark.usefixtures("_eight_cpus")
@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("", {}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/\n", {"cpu.max": ""}, 8),
        ("0::/pod/job\n", {"pod/job/cpu.max": "600000 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        ("5:cpuset:/\n4:cpu,cpuacct:/job\n", {**V1, "cpu/job/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/job\n", {**V1, "cpu/job/cpu.cfs_quota_us": "-1\n"}, 8),
        ("4:cpu:/docker/ab\n", {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_the_count_follows_a_containers_quota(tmp_path, groups, files, threads):
    write(tmp_path, {"proc/self/cgroup": groups})
    write(tmp_path / "sys/fs/cgroup", files)
    assert default_threads(tmp_path) == threads


@pytest.mark.usefixtures("_eight_cpus")
def test_hyper_threads_count_once(tmp_path):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}\n" for cpu in range(8)}
    write(tmp_path / "sys/devices/system/cpu", siblings)
    assert default_threads(tmp_path) == 4


def test_a_session_follows_taskset(tiny_llama):
    code = """
        import os, sys
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        from modelyard import build_pipeline
        session = build_pipeline(model=sys.argv[1]).model.sessions["decoder"]._session
        print(session.get_session_options().intra_op_num_threads)
    """
    assert run_python(code, tiny_llama) == "1"
