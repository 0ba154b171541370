"""Rotary embedding in plain operators, for the forms that an attention operator cannot apply by itself."""

import functools
from typing import Any

import numpy as np

from modelyard.graphs.batch import Batch
from modelyard.graphs.graph import Value
from modelyard.graphs.heads import Rotary


class Rotation:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._angles = functools.cache(self._look_up_angles)

    def __call__(self, x: Value, head_size: int, rotary: Rotary) -> Value:
        graph, pairs, (cos, sin) = x.graph, len(rotary.frequencies), self._angles(rotary, x.dtype)
        heads = graph.op("Reshape", x, graph.ints([0, -1, head_size]))
        first, second, *rest = graph.split(heads, [n for n in (pairs, pairs, head_size - 2 * pairs) if n], "rotary")
        turned = graph.op("Sub", first * cos, second * sin), second * cos + first * sin
        return graph.op("Flatten", graph.op("Concat", *turned, *rest, axis=2), axis=1, width=x.width)

    def _look_up_angles(self, rotary: Rotary, dtype: np.dtype[Any]) -> list[Value]:
        """Each token's cosines and sines: [tokens, 1, pairs]."""
        batch, graph = self._batch, self._batch.graph
        rows, tables = batch.positions, [rotary.tables()]
        if short := rotary.while_short:  # its rows follow the others
            graph.metadata["turning_point"] = str(short.positions)
            is_short = graph.op("LessOrEqual", batch.final_lengths, graph.ints(short.positions), dtype=bool)
            rows, tables = rows + is_short.cast(np.int64) * rotary.positions, [*tables, short.tables()]
        return [
            graph.op("Gather", graph.constant(np.concatenate(parts)[:, None].astype(dtype), "rotary"), rows)
            for parts in zip(*tables, strict=True)
        ]
