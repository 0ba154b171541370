"""Runs a portable decoder graph for the engine, and keeps its attention cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelyard.errors import ModelError
from modelyard.generation.decoder import STEP_TOKENS, Claim, Feed, Logits
from modelyard.runtime import cuda
from modelyard.runtime.buffers import Buffer, CacheShape, allocate
from modelyard.runtime.session import Array, Binding, Session, View

LEAST_CAPACITY = 128
KEPT_PLACES = 2048  # an idle cache of more rows times positions than this is given back


@dataclass(eq=False)
class Row:
    """A sequence's place in the cache."""

    index: int
    context: Any
    length: int = 0
    foreseen: int = 0


class GraphDecoder:
    """Each sequence has a row of one cache, which the graph reads and extends in place.

    A step covers the cache's leading rows, so rows are moved down into any holes first. The cache doubles in rows and
    in capacity as it needs to, as far as `budget` bytes go.
    """

    longest_rewind = math.inf

    def __init__(self, session: Session, budget: int) -> None:
        self.budget = budget
        self.turning_point = float(session.metadata.get("turning_point", math.inf))
        self._session = session
        self._names = [name for name in session.inputs if name.startswith("past.")]
        self._vocabulary_size: int = session.outputs["logits"].shape[-1]
        if not self._names:
            raise ModelError("A portable decoder graph needs attention in at least one layer.")
        self._dtype, (_, heads, _, head_size) = session.inputs[self._names[0]]
        self._no_cache = CacheShape(len(self._names), 0, heads, 0, head_size)
        if session.device.kind == "cuda":  # attention gets each tensor whole
            self.budget = min(budget, cuda.MOST_ELEMENTS * len(self._names) * self._dtype.itemsize)
        self.reset()

    def reset(self) -> None:
        self._rows: list[Row | None] = []
        self._cache: Buffer | None = None
        self._binding: Binding | None = None
        self._bound_rows = 0

    @property
    def used(self) -> int:
        return self._bytes(self._cache.shape) if self._cache else 0

    def needed(self, claims: Sequence[Claim]) -> int:
        """Every row is as long as the longest, and needs room for the longest chunk of a step after its own tokens."""
        chunk = min(STEP_TOKENS, max(claim.pending for claim in claims)) - 1 if len(claims) > 1 else 0
        rows, capacity = sum(claim.width for claim in claims), max(claim.length for claim in claims) + chunk
        return self._bytes(self._no_cache._replace(rows=rows, capacity=capacity))

    def open(self, contexts: Sequence[Any]) -> list[Row]:
        return [self._new_row(context) for context in contexts]

    def foresee(self, slot: Row, length: int) -> None:
        slot.foreseen = length

    def fork(self, slot: Row) -> Row:
        row = self._new_row(slot.context)
        self._reserve(slot.length)
        self._copy(slot, row.index)
        row.length, row.foreseen = slot.length, slot.foreseen
        return row

    def rewind(self, slot: Row, count: int) -> None:
        slot.length -= count

    def read(self, slot: Row, start: int, stop: int) -> Array:
        assert self._cache is not None
        return self._cache.read_row(slot.index, start, stop)

    def restore(self, slot: Row, parts: Sequence[Array]) -> None:
        length = sum(part.shape[2] for part in parts)
        self._reserve(length)
        assert self._cache is not None
        self._cache.write_row(slot.index, *parts)
        slot.length = length

    def discard(self, part: Array) -> None:
        """What `read` gave is a copy, and holds nothing here."""

    def release(self, slot: Row) -> None:
        self._rows[slot.index] = None
        if self._cache and not any(self._rows) and self._cache.shape.rows * self._cache.shape.capacity > KEPT_PLACES:
            self.reset()

    def step(self, feeds: Sequence[Feed]) -> Logits:
        width = max(len(feed.tokens) for feed in feeds)
        self._close_holes()
        positions = max(feed.slot.length for feed in feeds) + width  # every row needs room for the padded chunk
        self._reserve(positions)
        further = self._further_feeds(positions)

        input_ids = np.zeros((len(feeds), width), np.int64)
        past, new, wanted = np.zeros((3, len(feeds)), np.int32)
        for row, tokens, logit_count, _ in feeds:
            input_ids[row.index, : len(tokens)] = tokens
            past[row.index], new[row.index], wanted[row.index] = row.length, len(tokens), logit_count
            row.length += len(tokens)

        logits = np.empty((wanted.sum(), self._vocabulary_size), np.float32)
        binding = self._bound()
        binding.output("logits", View.of(logits))
        lengths = {"past_lengths": past, "input_lengths": new, "logit_counts": wanted}
        if "final_lengths" in self._session.inputs:
            lengths["final_lengths"] = np.array([max(row.length, row.foreseen) for row in self._rows if row], np.int32)
        binding.run({"input_ids": input_ids, **lengths, **further})

        ends = wanted.cumsum().tolist()
        order = [ends[row.index] - back for row, _, count, _ in feeds for back in range(count, 0, -1)]
        return logits if order == sorted(order) else logits[order]

    def _further_feeds(self, positions: int) -> dict[str, Array]:
        return {}

    def _new_row(self, context: Any) -> Row:
        if None not in self._rows:
            self._rows.append(None)
        row = Row(self._rows.index(None), context)
        self._rows[row.index] = row
        return row

    def _close_holes(self) -> None:
        while None in self._rows:
            if last := self._rows.pop():
                hole = self._rows.index(None)
                self._copy(last, hole)
                self._rows[hole], last.index = last, hole

    def _copy(self, row: Row, target: int) -> None:
        if self._cache and row.length:
            self._cache.copy_row(row.index, target, row.length)

    def _reserve(self, positions: int) -> None:
        cache = self._cache
        if cache and len(self._rows) <= cache.shape.rows and positions <= cache.shape.capacity:
            return
        self._reshape(positions, self.budget - self._other_bytes())

    def _reshape(self, positions: int, allowed: int) -> None:
        """Make room for every row to have `positions`, with no more to spare than fits in `allowed` bytes."""
        self._close_holes()
        cache, lengths = self._cache, {row.index: row.length for row in self._rows if row and row.length}
        least = len(self._rows), max([positions, *lengths.values()]), LEAST_CAPACITY
        shape = (cache.shape if cache else self._no_cache).within(allowed // self._dtype.itemsize, *least)
        if not cache or shape != cache.shape:
            self._cache = cache.grown(shape, lengths) if cache else allocate(shape, self._dtype, self._session.device)
            self._binding = None

    def _bytes(self, shape: CacheShape) -> int:
        return math.prod(shape) * self._dtype.itemsize

    def _other_bytes(self) -> int:
        """What a subclass has taken of the budget."""
        return 0

    def _bound(self) -> Binding:
        """The cache stays bound until it grows, or the number of rows changes."""
        if self._binding is None or self._bound_rows != len(self._rows):
            self._binding, self._bound_rows = self._session.bind(), len(self._rows)
            self._bind_cache(self._binding, self._bound_rows)
        return self._binding

    def _bind_cache(self, binding: Binding, rows: int) -> None:
        assert self._cache is not None
        for tensor, name in enumerate(self._names):
            view = self._cache.view(tensor, rows)
            binding.input(name, view)
            binding.output(name.replace("past", "present"), view)
