"""The memory of a paged attention cache: equal blocks, each of which may have several holders."""

import contextlib
import heapq
import mmap

import numpy as np

from modelyard.errors import DeviceError
from modelyard.runtime.resources import reserve

FIRST_BYTES = 2**29  # of address space, about. It doubles from there, up to the budget
KEPT_BYTES = 2**26  # of free blocks, which an idle pool keeps so that the next request need not fault them in


class BlockPool:
    """The lowest free block is taken first, and a block takes memory only once it has been written."""

    def __init__(self, block_bytes: int, budget: int) -> None:
        self.block_bytes = block_bytes
        self.capacity = budget // block_bytes
        self.array = np.empty((0, block_bytes), np.uint8)
        self.holders: list[int] = []  # of each block that was ever taken
        self._free: list[int] = []
        self._written: set[int] = set()  # the free blocks that still take memory

    @property
    def used(self) -> int:
        return len(self.holders) - len(self._free)

    @property
    def resident_bytes(self) -> int:
        return (self.used + len(self._written)) * self.block_bytes

    def take(self) -> int:
        if not self._free:
            if len(self.holders) == len(self.array):
                self._grow()
            self._free.append(len(self.holders))
            self.holders.append(0)
        block = heapq.heappop(self._free)
        self._written.discard(block)
        return self.hold(block)

    def hold(self, block: int) -> int:
        self.holders[block] += 1
        return block

    def drop(self, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            heapq.heappush(self._free, block)
            self._written.add(block)

    def give_back(self, *, everything: bool = False) -> None:
        """Return the memory of most free blocks, or of all, to the system."""
        for block in sorted(self._written)[0 if everything else KEPT_BYTES // self.block_bytes :]:
            self._written.remove(block)
            start, stop = block * self.block_bytes, (block + 1) * self.block_bytes
            start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE  # its whole pages
            if start < stop:
                self._advise("MADV_DONTNEED", start, stop - start)

    def _grow(self) -> None:
        if len(self.array) == self.capacity:
            raise DeviceError("The attention cache is full. Raise attention_cache_mb.")
        # Sizes halve down from the capacity, so that the old and the new copy together stay within it.
        count, least = self.capacity, max(len(self.array) + 1, FIRST_BYTES // self.block_bytes)
        while count // 2 >= least:
            count //= 2
        self._memory = reserve(count * self.block_bytes)
        self._advise("MADV_HUGEPAGE", 0, len(self._memory))
        larger = np.frombuffer(self._memory, np.uint8).reshape(count, self.block_bytes)
        larger[: len(self.array)] = self.array
        self.array = larger

    def _advise(self, advice: str, start: int, length: int) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system takes it
            self._memory.madvise(getattr(mmap, advice), start, length)
