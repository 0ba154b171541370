"""The cores and the memory that this process may use, within its container. ONNX Runtime counts the host's cores."""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from modelyard.errors import DeviceError
from modelyard.runtime import cuda
from modelyard.runtime.devices import Device

_share = sys.maxsize

# By version of cgroups: the limit's file, the usage's, and the part of the usage that the system can take back.
_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file")),
}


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
    for version, folder in _group_folders("cpu", root):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)


def cache_budget(device: Device, weights: int) -> int:
    """The default for the attention cache: half of what the weights leave free.

    It is an eighth of all the memory at least, so that a short squeeze while a model loads does not limit it for good.
    """
    free, total = host_memory() if device.kind == "cpu" else [cuda.describe(device.number).memory] * 2
    return max((free - weights) // 2, total // 8)


def host_memory(root: Path = Path("/")) -> tuple[int, ...]:
    """The free and the total bytes, within this process's container."""
    import psutil

    system = psutil.virtual_memory()
    return tuple(map(min, zip((system.available, system.total), *_of_groups(root), strict=True)))


def reserve(size: int) -> mmap.mmap:
    """Zeros. Only the pages that get written take memory."""
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise DeviceError(f"No memory for a cache of {size / 1e6:,.0f} MB. Lower attention_cache_mb.") from error


def _of_groups(root: Path) -> Iterator[tuple[int, int]]:
    for version, folder in _group_folders("memory", root):
        limit, usage, cached = _FILES[version]
        with contextlib.suppress(OSError, ValueError):  # no limit is "max"
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int((folder / usage).read_text()) - sum(int(stats.get(key, 0)) for key in cached)
            total = int((folder / limit).read_text())
            yield max(0, total - used), total


def _group_folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """This process's control groups and their parents, each with its version of cgroups."""
    mount = root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                version, base = (1, mount / controller) if controllers else (2, mount)
                own = Path(group.lstrip("/"))
                yield from ((version, base / folder) for folder in (own, *own.parents))
