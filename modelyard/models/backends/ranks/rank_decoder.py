"""The engine's decoder for a model that is split over ranks, and the attention cache that it steers in each."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from modelyard.errors import MachineError
from modelyard.generation.decoder import Feed, Logits
from modelyard.models.backends.ranks.group import Ranks

GROWTH = 128  # positions that are added at a time


class Chunk(NamedTuple):
    """One sequence's part in a step."""

    sequence: int
    past: int  # how many of its cached positions count
    tokens: Sequence[int]
    wanted: int  # for how many of the last tokens logits are wanted


class Cache:
    """A rank's own heads of each sequence: [layers, 2, heads, capacity, head size]. The parent keeps the lengths."""

    def __init__(self, empty: Any) -> None:
        self._empty = empty
        self._tensors: dict[int, Any] = {}

    def update(self, forks: Sequence[tuple[int, int]], live: set[int]) -> None:
        """Copy each fork's first sequence to its second, and forget all that are not `live`."""
        for parent, child in forks:
            self._tensors[child] = self._tensors.get(parent, self._empty).clone()
        self._tensors = {sequence: tensor for sequence, tensor in self._tensors.items() if sequence in live}

    def extended(self, chunk: Chunk) -> Any:
        """A view of the sequence's past, that ends with room for the chunk."""
        tensor, length = self._tensors.get(chunk.sequence, self._empty), chunk.past + len(chunk.tokens)
        *leading, capacity, size = tensor.shape
        if capacity < chunk.past:
            raise MachineError("The ranks were restarted while this request was under way. Send it again.")
        if capacity < length:
            self._tensors[chunk.sequence] = grown = tensor.new_empty(*leading, length + GROWTH, size)
            grown[..., :capacity, :] = tensor
        return self._tensors[chunk.sequence][..., :length, :]


class RankDecoder:
    """A slot is a number. Only `step` talks to the ranks, and tells them of the forks and releases before it."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._numbers = itertools.count()
        self.reset()

    def reset(self) -> None:
        self._lengths: dict[int, int] = {}
        self._forks: list[tuple[int, int]] = []

    def open(self, contexts: Sequence[Any]) -> list[int]:
        return [self._new_slot(0) for _ in contexts]

    def fork(self, slot: int) -> int:
        child = self._new_slot(self._lengths[slot])
        self._forks.append((slot, child))
        return child

    def rewind(self, slot: int, count: int) -> None:
        self._lengths[slot] -= count

    def release(self, slot: int) -> None:
        del self._lengths[slot]

    def step(self, feeds: Sequence[Feed]) -> Logits:
        chunks = [Chunk(feed.slot, self._lengths[feed.slot], feed.tokens, feed.logit_count) for feed in feeds]
        for feed in feeds:
            self._lengths[feed.slot] += len(feed.tokens)
        forks, self._forks = self._forks, []
        return np.hstack(self._ranks.call("step", forks, set(self._lengths), chunks))

    def _new_slot(self, length: int) -> int:
        slot = next(self._numbers)
        self._lengths[slot] = length
        return slot
