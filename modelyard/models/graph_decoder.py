"""Runs a decoder graph for the engine, and keeps its attention cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelyard.generation import Feed
from modelyard.generation.decoder import Logits
from modelyard.runtime.buffers import Buffer, CacheShape, allocate
from modelyard.runtime.session import Array, Binding, Session, View

LEAST_CAPACITY = 128
MANY_TOKENS = 8  # from which a step goes to the graph for prompts, where there is one
KEPT_PLACES = 2048  # an idle cache of more rows times positions than this is given back


@dataclass(eq=False)
class Row:
    """A sequence's place in the cache."""

    index: int
    context: Any
    length: int = 0


class GraphDecoder:
    """Each sequence has a row of one cache, which the graph reads and extends in place.

    A step covers the cache's leading rows, so rows are moved down into any holes first. The cache doubles in rows and
    in capacity as it needs to.
    """

    def __init__(self, session: Session, for_prompts: Session | None = None) -> None:
        self._session = session
        self._for_prompts = for_prompts or session
        self._names = [name for name in session.inputs if name.startswith("past.")]
        self._vocabulary_size: int = session.outputs["logits"].shape[-1]
        self._shortlist_rows = np.zeros(1, np.int64)
        self.reset()

    def reset(self) -> None:
        self._rows: list[Row | None] = []
        self._cache: Buffer | None = None
        self._bindings: dict[Session, Binding] = {}
        self._bound_rows = 0

    def open(self, contexts: Sequence[Any]) -> list[Row]:
        return [self._new_row(context) for context in contexts]

    def fork(self, slot: Row) -> Row:
        row = self._new_row(slot.context)
        self._reserve(slot.length)
        self._copy(slot, row.index)
        row.length = slot.length
        return row

    def rewind(self, slot: Row, count: int) -> None:
        slot.length -= count

    def read(self, slot: Row, start: int, stop: int) -> Array:
        assert self._cache is not None
        return self._cache.read_row(slot.index, start, stop)

    def restore(self, slot: Row, parts: Sequence[Array]) -> None:
        length = sum(part.shape[2] for part in parts)
        self._reserve(length + LEAST_CAPACITY)  # growing straight afterwards would copy it all again
        assert self._cache is not None
        self._cache.write_row(slot.index, *parts)
        slot.length = length

    def release(self, slot: Row) -> None:
        self._rows[slot.index] = None
        if self._cache and not any(self._rows) and self._cache.shape.rows * self._cache.shape.capacity > KEPT_PLACES:
            self.reset()

    def step(self, feeds: Sequence[Feed]) -> Logits:
        width = max(len(feed.tokens) for feed in feeds)
        self._reserve(max(feed.slot.length for feed in feeds) + width)  # every row needs room for the padded chunk
        self._close_holes()

        input_ids = np.zeros((len(feeds), width), np.int64)
        past, new, wanted = np.zeros((3, len(feeds)), np.int32)
        for row, tokens, logit_count, _ in feeds:
            input_ids[row.index, : len(tokens)] = tokens
            past[row.index], new[row.index], wanted[row.index] = row.length, len(tokens), logit_count
            row.length += len(tokens)

        logits = np.empty((wanted.sum(), self._vocabulary_size), np.float32)
        further = self._further_feeds()
        session = self._for_prompts if new.sum() >= MANY_TOKENS else self._session
        self._shortlist_rows[0] = len(logits) * all(feed.best_only for feed in feeds)
        binding = self._bound(session)
        binding.output("logits", View.of(logits))
        lengths = {"past_lengths": past, "input_lengths": new, "logit_counts": wanted}
        binding.run({"input_ids": input_ids, **lengths, **further})

        ends = wanted.cumsum().tolist()
        order = [ends[row.index] - back for row, _, count, _ in feeds for back in range(count, 0, -1)]
        return logits if order == sorted(order) else logits[order]

    def _further_feeds(self) -> dict[str, Array]:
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
        assert self._cache is not None
        self._cache.copy_row(row.index, target, row.length)

    def _reserve(self, positions: int) -> None:
        cache = self._cache
        if cache and len(self._rows) <= cache.shape.rows and positions <= cache.shape.capacity:
            return
        dtype, (_, heads, _, head_size) = self._session.inputs[self._names[0]]
        rows = power_of_two(max(len(self._rows), cache.shape.rows if cache else 1))
        capacity = power_of_two(max(positions, cache.shape.capacity if cache else LEAST_CAPACITY))
        shape = CacheShape(len(self._names), rows, heads, capacity, head_size)
        lengths = {row.index: row.length for row in self._rows if row and row.length}
        self._cache = cache.grown(shape, lengths) if cache else allocate(shape, dtype, self._session.device)
        self._bindings = {}

    def _bound(self, session: Session) -> Binding:
        """The cache stays bound until it grows, or the number of rows changes."""
        if self._bound_rows != len(self._rows):
            self._bindings, self._bound_rows = {}, len(self._rows)
        if session not in self._bindings:
            self._bindings[session] = session.bind()
            self._bind_cache(self._bindings[session], self._bound_rows)
            if "shortlist_rows" in session.optional_inputs:
                self._bindings[session].input("shortlist_rows", View.of(self._shortlist_rows))
        return self._bindings[session]

    def _bind_cache(self, binding: Binding, rows: int) -> None:
        assert self._cache is not None
        for tensor, name in enumerate(self._names):
            view = self._cache.view(tensor, rows)
            binding.input(name, view)
            binding.output(name.replace("past", "present"), view)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
