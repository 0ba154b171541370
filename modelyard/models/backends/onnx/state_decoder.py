"""Runs a portable decoder graph in which some layers keep a state, which it holds beside the attention cache."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from modelyard.generation.decoder import Claim
from modelyard.models.backends.onnx.graph_decoder import GraphDecoder, Row
from modelyard.runtime.buffers import Buffer, CacheShape, allocate
from modelyard.runtime.session import Binding, Session

_STATE_TYPE = np.dtype(np.float32)


class StateDecoder(GraphDecoder):
    """A sequence has the same row in the states as in the cache. States of one shape share a buffer."""

    longest_rewind = 0

    def __init__(self, session: Session, budget: int) -> None:
        self._groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, port in session.inputs.items():
            if name.startswith("state."):
                self._groups[tuple(port.shape[1:])].append(name)
        self._row_bytes = (
            sum(math.prod(each) * len(names) for each, names in self._groups.items()) * _STATE_TYPE.itemsize
        )
        super().__init__(session, budget)

    def reset(self) -> None:
        super().reset()
        self._states: list[Buffer] = []
        self._state_rows = 0

    def needed(self, claims: Sequence[Claim]) -> int:
        return super().needed(claims) + sum(claim.width for claim in claims) * self._row_bytes

    def _copy(self, row: Row, target: int) -> None:
        super()._copy(row, target)
        for states in self._states if row.length else ():
            states.copy_row(row.index, target, states.shape.capacity)

    def _reserve(self, positions: int) -> None:
        if len(self._rows) > self._state_rows:
            self._reshape(positions, self.budget - self._other_bytes())
        super()._reserve(positions)

    def _reshape(self, positions: int, allowed: int) -> None:
        """States are large, and get no rows to spare."""
        self._close_holes()
        if (rows := len(self._rows)) != self._state_rows:
            shapes = [CacheShape(len(names), rows, *each) for each, names in self._groups.items()]
            used = [row.index for row in self._rows if row and row.length]
            self._states = [
                old.grown(shape, dict.fromkeys(used, shape.capacity))
                for old, shape in zip(self._states, shapes, strict=False)
            ] or [allocate(shape, _STATE_TYPE, self._session.device) for shape in shapes]
            self._state_rows, self._binding = rows, None
        super()._reshape(positions, self.budget - self._other_bytes())

    def _other_bytes(self) -> int:
        return self._state_rows * self._row_bytes

    def _bind_cache(self, binding: Binding, rows: int) -> None:
        super()._bind_cache(binding, rows)
        for states, names in zip(self._states, self._groups.values(), strict=True):
            for tensor, name in enumerate(names):
                binding.input(name, view := states.view(tensor, rows))
                binding.output(f"next_{name}", view)
