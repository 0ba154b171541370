from types import SimpleNamespace

import pytest

from modelyard.runtime import resources
from modelyard.runtime.devices import CPU
from tests.runtime.test_threads import write

V2 = {"memory.current": "700\n", "memory.stat": "anon 400\nactive_file 100\ninactive_file 200\n"}
V1 = {"memory.usage_in_bytes": "700\n", "memory.stat": "total_inactive_file 200\n"}


def under(folder, files):
    return {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "free", "total"),
    [
        ("", {}, 5000, 6000),
        ("0::/\n", under(".", {**V2, "memory.max": "max\n"}), 5000, 6000),
        ("0::/\n", under(".", {**V2, "memory.max": "1000\n"}), 600, 1000),
        (
            "0::/pod/job\n",
            under("pod/job", {**V2, "memory.max": "max"}) | under("pod", {**V2, "memory.max": "900"}),
            500,
            900,
        ),
        ("4:memory:/job\n", under("memory/job", {**V1, "memory.limit_in_bytes": "1000\n"}), 500, 1000),
        ("4:memory:/job\n", under("memory/job", {**V1, "memory.limit_in_bytes": f"{2**63 - 4096}\n"}), 5000, 6000),
    ],
)
def test_free_memory_stays_within_a_containers_limit(tmp_path, monkeypatch, groups, files, free, total):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000, total=6000))
    write(tmp_path, {"proc/self/cgroup": groups, **files})
    assert resources.host_memory(tmp_path) == (free, total)


@pytest.mark.parametrize(("weights", "budget"), [(0, 4000), (2000, 3000), (9000, 1500)])
def test_the_default_budget_leaves_room_for_the_weights(monkeypatch, weights, budget):
    monkeypatch.setattr(resources, "host_memory", lambda: (8000, 12_000))
    assert resources.cache_budget(CPU, weights) == budget
