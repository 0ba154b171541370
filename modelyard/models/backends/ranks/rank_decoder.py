"""The engine's decoder for a model that is split over ranks."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelyard.generation import Feed
from modelyard.generation.decoder import Logits
from modelyard.models.backends.ranks.cache import Chunk
from modelyard.models.backends.ranks.group import Ranks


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
