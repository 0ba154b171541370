"""Runs a decoder graph that attends to an encoder, and keeps the cross-attention cache."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np

from modelyard.models.graph_decoder import GraphDecoder, Row, power_of_two
from modelyard.runtime.buffers import Buffer, CacheShape, allocate
from modelyard.runtime.session import Array, Binding, Session

KEPT_PLACES = 16_384  # an idle cache of more sources times positions than this is given back

Fill = Callable[[Buffer, Mapping[int, Any]], None]
"""Computes the keys and values of some sources, each into the row of the cache that it is listed under."""


class CrossDecoder(GraphDecoder):
    """A context is a source, with one item for each position that the decoder attends to.

    Sequences that were opened with the same object share one row of this cache. The row also outlasts them, until its
    place is needed, so a source that is decoded again straight away is not computed again.
    """

    def __init__(self, session: Session, fill: Fill) -> None:
        self._fill = fill
        self._cross_names = [name for name in session.inputs if name.startswith("cross.")]
        super().__init__(session)

    def reset(self) -> None:
        super().reset()
        self._cross: Buffer | None = None
        self._held: dict[int, Sized] = {}  # whose keys and values each row has, in use or not
        self._source_count = 0

    def release(self, slot: Row) -> None:
        super().release(slot)
        if self._cross and not any(self._rows) and self._cross.shape.rows * self._cross.shape.capacity > KEPT_PLACES:
            self.reset()

    def _further_feeds(self) -> dict[str, Array]:
        contexts = [row.context for row in self._rows if row]
        sources = {id(context): context for context in contexts}
        cross = self._reserve_cross(sources)
        places = self._place(cross, sources)
        if self._source_count != len(sources):
            self._source_count, self._bindings = len(sources), {}

        feeds = {"source_indices": np.array([places[id(context)] for context in contexts], np.int32)}
        if "cross_mask" in self._session.inputs:
            lengths = np.array([[len(self._held[row])] for row in range(len(sources))])
            feeds["cross_mask"] = (np.arange(cross.shape.capacity) < lengths).astype(np.int32)
        return feeds

    def _place(self, cross: Buffer, sources: Mapping[int, Sized]) -> dict[int, int]:
        """Bring the sources into the leading rows, which are the ones that a step covers. Returns each one's row."""
        places = {id(source): row for row, source in self._held.items() if id(source) in sources}
        missing = {}
        free = set(range(len(sources))).difference(places.values())
        for key, source in sources.items():
            if (row := places.get(key, cross.shape.rows)) < len(sources):
                continue
            places[key] = target = free.pop()
            if self._held.pop(row, None) is None:
                missing[target] = source
            else:
                cross.copy_row(row, target, cross.shape.capacity)
            self._held[target] = source
        if missing:
            self._fill(cross, missing)
        return places

    def _reserve_cross(self, sources: Mapping[int, Sized]) -> Buffer:
        dtype, (_, heads, length, head_size) = self._session.inputs[self._cross_names[0]]
        longest = max(map(len, sources.values()))
        capacity = length if isinstance(length, int) else longest + -longest % 16
        kept = {row: source for row, source in self._held.items() if id(source) in sources}
        cross = self._cross
        if cross and not kept and cross.shape.capacity != capacity:  # attention pays for the whole capacity
            cross = None
        if cross and len(sources) <= cross.shape.rows and capacity <= cross.shape.capacity:
            return cross

        rows = power_of_two(max(len(sources), cross.shape.rows if cross else 1))
        capacity = max(capacity, cross.shape.capacity if cross else 0)
        shape = CacheShape(len(self._cross_names), rows, heads, capacity, head_size)
        lengths = {row: len(source) for row, source in kept.items()}
        self._cross = cross.grown(shape, lengths) if cross else allocate(shape, dtype, self._session.device)
        self._held, self._bindings = kept, {}
        return self._cross

    def _bind_cache(self, binding: Binding, rows: int) -> None:
        super()._bind_cache(binding, rows)
        assert self._cross is not None
        for tensor, name in enumerate(self._cross_names):
            binding.input(name, self._cross.view(tensor, self._source_count))
