"""How many threads a session gets. ONNX Runtime's default counts the host's cores, whatever this process may use."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from modelyard.runtime.cgroups import group_folders

_share = sys.maxsize


def keep_to_share(cpus: int) -> None:
    """For a process that a scheduler has given some of the machine's CPUs, without telling the system."""
    global _share
    _share = cpus


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that this process may run on, within its container's CPU quota."""
    if sys.platform != "linux":
        return max(1, min(_share, (os.cpu_count() or 1) // 2))
    cores = {_core_of(cpu, root) for cpu in os.sched_getaffinity(0)}
    return max(1, min([_share, len(cores), *map(math.floor, _quotas(root))]))


def _core_of(cpu: int, root: Path) -> str:
    """Hyper-threads of one core share its arithmetic units, so they count once."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limits of this process's control groups and of their parents, in cgroup v2 and v1."""
    for version, folder in group_folders("cpu", root):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)
