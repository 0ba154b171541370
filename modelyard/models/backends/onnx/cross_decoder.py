"""Runs a portable decoder graph that attends to an encoder, and keeps the cross-attention cache."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from modelyard.generation.decoder import Claim
from modelyard.models.backends.onnx.graph_decoder import GraphDecoder, Row
from modelyard.runtime.buffers import Buffer, CacheShape, allocate, power_of_two
from modelyard.runtime.session import Array, Binding, Session

KEPT_PLACES = 16_384  # an idle cache of more sources times positions than this is given back

Fill = Callable[[Buffer, Mapping[int, Any]], None]
"""Computes the keys and values of some sources, each into the row of the cache that it is listed under."""


class CrossDecoder(GraphDecoder):
    """A context is a source, with one item for each position that the decoder attends to.

    Sequences that were opened with the same object share one row of this cache. The row also outlasts them, until its
    place is needed, so a source that is decoded again straight away is not computed again.
    """

    def __init__(self, session: Session, budget: int, fill: Fill) -> None:
        self._fill = fill
        self._cross_names = [name for name in session.inputs if name.startswith("cross.")]
        super().__init__(session, budget)

    def reset(self) -> None:
        super().reset()
        self._cross: Buffer | None = None
        self._held: dict[int, Sized] = {}  # whose keys and values each row has, in use or not
        self._source_count = 0

    @property
    def used(self) -> int:
        return super().used + (self._bytes(self._cross.shape) if self._cross else 0)

    def needed(self, claims: Sequence[Claim]) -> int:
        return super().needed(claims) + self._bytes(self._tight({id(claim.context): claim.context for claim in claims}))

    def release(self, slot: Row) -> None:
        super().release(slot)
        if self._cross and not any(self._rows) and self._cross.shape.rows * self._cross.shape.capacity > KEPT_PLACES:
            self.reset()

    def _further_feeds(self, positions: int) -> dict[str, Array]:
        contexts = [row.context for row in self._rows if row]
        sources = {id(context): context for context in contexts}
        cross = self._reserve_cross(sources, positions)
        places = self._place(cross, sources)
        if self._source_count != len(sources):
            self._source_count, self._binding = len(sources), None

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

    def _reserve_cross(self, sources: Mapping[int, Sized], positions: int) -> Buffer:
        """Both caches keep room to spare only while they fit in the budget together."""
        assert self._cache is not None
        cross, tight = self._cross, self._tight(sources)
        kept = {row: source for row, source in self._held.items() if id(source) in sources}
        if cross and not kept and cross.shape.capacity != tight.capacity:  # attention pays for the whole capacity
            cross = None
        shape = cross.shape if cross else tight
        rows = shape.rows if tight.rows <= shape.rows else power_of_two(tight.rows)
        shape = shape._replace(rows=rows, capacity=max(shape.capacity, tight.capacity))
        if self._bytes(shape) + self._bytes(self._cache.shape) > self.budget:
            self._reshape(positions, self.budget - self._bytes(shape := tight))
            kept = {row: source for row, source in kept.items() if row < shape.rows}
        if not cross or shape != cross.shape:
            lengths = {row: len(source) for row, source in kept.items()}
            cross = cross.grown(shape, lengths) if cross else allocate(shape, self._dtype, self._session.device)
            self._cross, self._held, self._binding = cross, kept, None
        return cross

    def _tight(self, sources: Mapping[int, Sized]) -> CacheShape:
        _, heads, length, head_size = self._session.inputs[self._cross_names[0]].shape
        longest = max(map(len, sources.values()))
        capacity = length if isinstance(length, int) else longest + -longest % 16
        return CacheShape(len(self._cross_names), len(sources), heads, capacity, head_size)

    def _other_bytes(self) -> int:
        return self._bytes(self._cross.shape) if self._cross else 0

    def _bind_cache(self, binding: Binding, rows: int) -> None:
        super()._bind_cache(binding, rows)
        assert self._cross is not None
        for tensor, name in enumerate(self._cross_names):
            binding.input(name, self._cross.view(tensor, self._source_count))
