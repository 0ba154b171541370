"""How much memory is free, and memory that costs nothing until it is written."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from modelyard.errors import DeviceError
from modelyard.runtime.cgroups import group_folders
from modelyard.runtime.devices import Device, gpu_memory

# By version of cgroups: the limit's file, the usage's, and the part of the usage that the system can take back.
_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    2: ("memory.max", "memory.current", ("active_file", "inactive_file")),
}


class Memory(NamedTuple):
    """In bytes."""

    free: int
    total: int


def cache_budget(device: Device, weights: int) -> int:
    """The default for the attention cache: half of what the weights leave free.

    It is an eighth of all the memory at least, so that a short squeeze while a model loads does not limit it for good.
    """
    free, total = host_memory() if device.kind == "cpu" else [gpu_memory(device.number)] * 2
    return max((free - weights) // 2, total // 8)


def host_memory(root: Path = Path("/")) -> Memory:
    """Within this process's container."""
    import psutil

    system = psutil.virtual_memory()
    return Memory(*map(min, zip(Memory(system.available, system.total), *_of_groups(root), strict=True)))


def reserve(size: int) -> mmap.mmap:
    """Zeros. Only the pages that get written take memory."""
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise DeviceError(f"No memory for a cache of {size / 1e6:,.0f} MB. Lower attention_cache_mb.") from error


def _of_groups(root: Path) -> Iterator[Memory]:
    for version, folder in group_folders("memory", root):
        limit, usage, cached = _FILES[version]
        with contextlib.suppress(OSError, ValueError):  # no limit is "max"
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int((folder / usage).read_text()) - sum(int(stats.get(key, 0)) for key in cached)
            total = int((folder / limit).read_text())
            yield Memory(max(0, total - used), total)
