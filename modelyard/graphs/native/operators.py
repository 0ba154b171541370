"""The layers that differ between the two kinds of graph, in their native form."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modelyard.errors import ModelError
from modelyard.graphs.batch import Batch, DecoderBatch, Lane, PagedBatch
from modelyard.graphs.graph import Array, Value
from modelyard.graphs.heads import DeltaHeads, Experts, Heads, Rotary, Scoring
from modelyard.graphs.native.blocks import STATE, WHOLE, WINDOW, layer_bytes
from modelyard.graphs.native.input_sizes import InputSizes, balancing_shift, has_outliers
from modelyard.graphs.native.packing import Format, exact_format, pack, stored_format
from modelyard.graphs.precision import Role, Target

LINEAR, NORM, ATTENTION = "modelyard:Linear", "modelyard:Norm", "modelyard:Attention"
COMBINE, EXPERTS = "modelyard:Combine", "modelyard:Experts"
CONVOLUTION, DELTA_RULE = "modelyard:Convolution", "modelyard:DeltaRule"
_LARGEST_HEAD = 1024
_STRIP = 32  # columns of a delta rule's state that lie together


class NotNativeError(ModelError):
    """An architecture asks for something that only a portable graph can do."""


class Kind(enum.IntEnum):
    CAUSAL = 0
    FULL = 1
    CROSS = 2


class NativeOperators:
    """Each layer becomes a node of its own here. `fusion` joins them once the graph is whole."""

    def __init__(self, batch: Batch, target: Target) -> None:
        if isinstance(batch, DecoderBatch):
            raise NotNativeError("its decoder has the portable signature")
        self._batch, self._graph, self._target = batch, batch.graph, target
        self._tables = functools.cache(self._make_tables)
        self._sequences: Value | None = None
        self._sizes = InputSizes()
        self._biases: list[Value] = []

    def product(self, x: Value, weight: Array, bias: Array | None, name: str, role: Role, shift: Array | None) -> Value:
        format = self._format(role, lambda: exact_format(weight))
        if format is Format.INT4 and (sizes := self._sizes.of(x)) is not None:
            format, shift = Format.INT8 if has_outliers(sizes) else format, balancing_shift(sizes, weight)
        factors = None if shift is None else self._graph.constant(1 / shift)
        inputs = [x, self._graph.constant(pack(weight, bias, format, shift), name), None, None, None, None, factors]
        result = self._graph.op(LINEAR, *inputs, name=name, width=len(weight), format=format, features=len(weight))
        if format is Format.INT4:
            self._sizes.note_product(result, x, weight)
        return result

    def norm(self, x: Value, arrays: Sequence[Array], name: str, epsilon: float) -> Value:
        scales = [self._graph.constant(array.astype(np.float32), name) for array in arrays]
        result = self._graph.op(NORM, x, *[*scales, None][:2], name=name, width=x.width, epsilon=epsilon)
        if arrays[0].size == x.width:
            self._sizes.note_norm(result, arrays[0])
        return result

    def rotates(self, rotary: Rotary, heads: Heads) -> bool:
        """Whether `attention` can apply it."""
        return rotary.while_short is None

    def attention(self, qkv: Sequence[Value], heads: Heads, name: str, scoring: Scoring) -> Value:
        bias, rotary, window, soft_cap = scoring
        if bias is not None and bias not in self._biases:
            raise NotNativeError(f"{name} has a bias that does not come straight from distance_bias")
        lane, window = None, min(window or 0, 2**24)
        if isinstance(self._batch, PagedBatch):
            lane = self._batch.lane(WINDOW if window else WHOLE)
            self._graph.metadata["window"] = str(max(window, int(self._graph.metadata.get("window", 0))))
        else:
            self._sequences = self._sequences or self._batch.sequences(qkv[0])
        cached = (lane.sequences, lane.cache) if lane else (self._sequences, None)
        inputs = [*[*qkv, None, None][:3], *cached, *self._tables(rotary), bias]
        kind = Kind.CAUSAL if lane else Kind.FULL
        return self._attend(kind, lane, inputs, heads, name, window=window, soft_cap=float(soft_cap or 0))

    def cross_attention(self, queries: Value, heads: Heads, name: str, length: int | None) -> Value:
        assert isinstance(self._batch, PagedBatch)
        self._graph.metadata["cross_heads"] = f"{heads.kv} {heads.size} {self._target.cache_dtype}"
        lane = self._batch.lane(WHOLE)
        return self._attend(Kind.CROSS, lane, [queries, None, None, self._batch.sources, lane.cache], heads, name)

    def experts(self, x: Value, scores: Value, experts: Experts, name: str, role: Role) -> Value:
        format = self._format(role, lambda: stored_format(experts.dtype))
        weights = [
            self._graph.joined((pack(weight, None, format) for weight in each()), name) for each in experts.matrices
        ]
        settings = {"format": format, "features": experts.inner_width, **experts.routing._asdict()}
        return self._graph.op(EXPERTS, x, *weights, scores, name=name, width=x.width, **settings)

    def convolution(self, x: Value, taps: Array, bias: Array | None, name: str) -> Value:
        arrays = [
            None if each is None else self._graph.constant(each.astype(np.float32), name) for each in (taps, bias)
        ]
        return self._with_state(CONVOLUTION, x, arrays, taps[1:].size, name=name, width=x.width)

    def delta_rule(
        self, qkv: Value, gates: Sequence[Value], log_rates: Array, biases: Array, heads: DeltaHeads, name: str
    ) -> Value:
        inputs = [*gates, *(self._graph.constant(each, name) for each in (np.exp(log_rates), biases))]
        size = heads.value_count * heads.key_size * (heads.value_size + -heads.value_size % _STRIP)
        return self._with_state(DELTA_RULE, qkv, inputs, size, name=name, width=heads.width, **heads._asdict())

    def distance_bias(self, table: Array, name: str) -> Value:
        self._biases.append(self._graph.constant(table.T, name))
        return self._biases[-1]

    def _format(self, role: Role, exact: Callable[[], Format]) -> Format:
        if bits := self._target.bits(role):
            return Format.INT8 if bits == 8 else Format.INT4
        return Format.FP16 if self._target.precision == "fp16" else exact()

    def _with_state(self, op: str, x: Value, inputs: Sequence[Value | None], floats: int, **attributes: Any) -> Value:
        assert isinstance(self._batch, PagedBatch), "only a decoder keeps a state"
        lane = self._batch.lane(STATE)
        offset = lane.place(4 * (floats + -floats % 16))
        return self._graph.op(op, x, lane.sequences, lane.cache, *inputs, offset=offset, **attributes)

    def _attend(
        self, kind: Kind, lane: Lane | None, inputs: list[Value | None], heads: Heads, name: str, **attributes: Any
    ) -> Value:
        if heads.size > _LARGEST_HEAD:
            raise NotNativeError(f"{name} has heads of more than {_LARGEST_HEAD:,} features")
        attributes |= {"heads": heads.count, "kv_heads": heads.kv, "size": heads.size, "scale": heads.score_scale}
        dtype = self._target.cache_dtype
        offset = lane.place(layer_bytes(heads.kv, heads.size, dtype), kind) if lane else 0
        attributes |= {"offset": offset, "half": int(dtype == np.float16)}
        return self._graph.op(ATTENTION, *inputs, name=name, width=heads.widths[0], kind=int(kind), **attributes)

    def _make_tables(self, rotary: Rotary | None) -> list[Value | None]:
        return [self._graph.constant(table, "rotary") for table in rotary.tables()] if rotary else [None, None]
