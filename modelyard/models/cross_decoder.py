"""Runs an encoder and a decoder graph for the engine, and keeps the cross-attention cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelyard.models.graph_decoder import GraphDecoder, Row, power_of_two
from modelyard.models.graph_encoder import run_encoder
from modelyard.runtime.buffers import Buffer, CacheShape, allocate
from modelyard.runtime.session import Array, Binding, Session


class CrossDecoder(GraphDecoder):
    """A context is a source's token ids. Its keys and values are computed when the sequence opens, and never again."""

    def __init__(self, session: Session, encoder: Session) -> None:
        self._encoder = encoder
        self._cross_names = [name for name in session.inputs if name.startswith("cross.")]
        super().__init__(session)

    def reset(self) -> None:
        super().reset()
        self._cross: Buffer | None = None
        self._sources: dict[int, Sequence[int]] = {}  # whose keys and values each row holds, in use or not

    def open(self, contexts: Sequence[Any]) -> list[Row]:
        rows = super().open(contexts)
        cross = self._reserve_cross(max(map(len, contexts)))
        tensors, _, heads, capacity, head_size = cross.shape
        for row, source, states in zip(rows, contexts, run_encoder(self._encoder, contexts), strict=True):
            padded = np.zeros((tensors, heads, capacity, head_size), states.dtype)
            padded[:, :, : len(source)] = states.reshape(len(source), tensors, heads, head_size).transpose(1, 2, 0, 3)
            cross.write_row(row.index, padded)
            self._sources[row.index] = source
        return rows

    def release(self, slot: Row) -> None:
        super().release(slot)
        if not any(self._rows):  # attention pays for the whole capacity, so start small again
            self._cross, self._sources, self._binding = None, {}, None

    def _copy(self, row: Row, target: int) -> None:
        super()._copy(row, target)
        source = self._sources[row.index]
        if self._sources.get(target) is not source:  # a beam mostly takes over the row of a sibling
            cross = self._reserve_cross(len(source))
            cross.copy_row(row.index, target, cross.shape.capacity)
            self._sources[target] = source

    def _reserve_cross(self, positions: int) -> Buffer:
        cross = self._cross
        if cross and len(self._rows) <= cross.shape.rows and positions <= cross.shape.capacity:
            return cross
        dtype, (_, heads, _, head_size) = self._session.inputs[self._cross_names[0]]
        rows = power_of_two(max(len(self._rows), cross.shape.rows if cross else 1))
        capacity = max(positions + -positions % 16, cross.shape.capacity if cross else 0)
        shape = CacheShape(len(self._cross_names), rows, heads, capacity, head_size)
        lengths = {index: len(source) for index, source in self._sources.items()}
        self._cross = cross.grown(shape, lengths) if cross else allocate(shape, dtype, self._session.device)
        self._binding = None
        return self._cross

    def _bind_cache(self, binding: Binding, rows: int) -> None:
        super()._bind_cache(binding, rows)
        assert self._cross is not None
        for tensor, name in enumerate(self._cross_names):
            binding.input(name, self._cross.view(tensor, rows))

    def _further_feeds(self) -> dict[str, Array]:
        assert self._cross is not None
        lengths = np.array([[len(self._sources[index])] for index in range(len(self._rows))])
        return {"cross_mask": (np.arange(self._cross.shape.capacity) < lengths).astype(np.int32)}
