"""Layers that keep a state of a fixed size for each sequence, in place of keys and values."""

import functools
from collections.abc import Sequence

import numpy as np

from modelyard.graphs.batch import DecoderBatch
from modelyard.graphs.graph import Array, Shape, Value
from modelyard.graphs.heads import DeltaHeads

_END = 2**31 - 1


class StateLayers:
    """Each gets an input in fp32, which the caller also binds as its output. A row with no past counts as zeros."""

    def __init__(self, batch: DecoderBatch) -> None:
        self._batch, self._graph = batch, batch.graph
        self._count = 0

    def convolution(self, x: Value, taps: Array, bias: Array | None, name: str) -> Value:
        batch, graph, kept = self._batch, self._graph, len(taps) - 1
        shape: Shape = ["batch", 1, kept, taps.shape[1]]
        past = graph.op("Squeeze", self._past(shape), graph.ints([1]))
        rows = graph.op("Concat", past, batch.pad(x.cast(np.float32)), axis=1)
        last = graph.op("Reshape", batch.new_lengths.cast(np.int64), graph.ints([-1, 1, 1, 1]))
        last = graph.op("Add", last, graph.constant(np.arange(kept)[:, None]))
        self._present(graph.op("GatherND", rows, last, batch_dims=1), shape)

        terms = [] if bias is None else [graph.constant(bias.astype(np.float32), f"{name}.bias")]
        for tap, weights in enumerate(taps.astype(np.float32)):
            shifted = graph.op("Slice", rows, graph.ints([tap]), graph.ints([tap - kept or _END]), graph.ints([1]))
            terms.append(shifted * graph.constant(weights, name))
        return batch.pack(graph.op("Sum", *terms, name=name, width=x.width)).cast(x.dtype)

    def delta_rule(
        self, qkv: Value, gates: Sequence[Value], log_rates: Array, biases: Array, heads: DeltaHeads, name: str
    ) -> Value:
        graph = self._graph
        shape: Shape = ["batch", heads.value_count, heads.value_size, heads.key_size]
        result = graph.op(
            "com.microsoft:GatedDeltaNet",
            qkv.cast(np.float32),
            None,
            None,
            self._starts,
            *(gate.cast(np.float32) for gate in gates),
            self._past(shape),
            *(graph.constant(each, name) for each in (log_rates, biases)),
            name=name,
            gate_activation="softplus",
            beta_activation="sigmoid",
            qk_l2_norm=1,
        )
        self._present(graph.further_output(result), shape)
        return graph.op("Flatten", result, axis=1, width=heads.width).cast(qkv.dtype)

    @functools.cached_property
    def _starts(self) -> Value:
        """Where each row's tokens start, and where the last one's end."""
        graph = self._graph
        return graph.op("CumSum", graph.op("Pad", self._batch.new_lengths, graph.ints([1, 0])), graph.ints(0))

    @functools.cached_property
    def _has_past(self) -> Value:
        return self._graph.op("Reshape", self._batch.past_lengths, self._graph.ints([-1, 1, 1, 1])).cast(bool)

    def _past(self, shape: Shape) -> Value:
        graph = self._graph
        state, zero = graph.input(f"state.{self._count}", np.float32, shape), graph.constant(np.zeros((), np.float32))
        return graph.op("Where", self._has_past, state, zero, dtype=np.float32)

    def _present(self, state: Value, shape: Shape) -> None:
        self._graph.output(f"next_state.{self._count}", state, shape)
        self._count += 1
