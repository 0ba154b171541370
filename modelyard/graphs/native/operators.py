"""The layers that differ between the two kinds of graph, in their native form."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelyard.errors import ModelError
from modelyard.graphs.batch import Batch, DecoderBatch, PagedBatch
from modelyard.graphs.graph import Array, Value
from modelyard.graphs.heads import Heads, Rotary, Scoring
from modelyard.graphs.native.blocks import layer_bytes
from modelyard.graphs.native.input_sizes import InputSizes, balancing_shift, has_outliers
from modelyard.graphs.native.packing import Format, exact_format, pack
from modelyard.graphs.precision import Role, Target

LINEAR, NORM, ATTENTION = "modelyard:Linear", "modelyard:Norm", "modelyard:Attention"
_LARGEST_HEAD = 1024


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
        self._filled = dict.fromkeys(Kind, 0)  # how many bytes of a block the layers so far take

    def product(self, x: Value, weight: Array, bias: Array | None, name: str, role: Role, shift: Array | None) -> Value:
        format = self._format(weight, role)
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
        self._sizes.note_norm(result, arrays[0])
        return result

    def attention(self, qkv: Sequence[Value], heads: Heads, name: str, scoring: Scoring) -> Value:
        bias, rotary, window, soft_cap = scoring
        if bias is not None and bias not in self._biases:
            raise NotNativeError(f"{name} has a bias that does not come straight from distance_bias")
        self._sequences = self._sequences or self._batch.sequences(qkv[0])
        kind = Kind.CAUSAL if isinstance(self._batch, PagedBatch) else Kind.FULL
        inputs = [*[*qkv, None, None][:3], self._sequences, self._cache, *self._tables(rotary), bias]
        return self._attend(kind, inputs, heads, name, window=min(window or 0, 2**24), soft_cap=float(soft_cap or 0))

    def cross_attention(self, queries: Value, heads: Heads, name: str, length: int | None) -> Value:
        assert isinstance(self._batch, PagedBatch)
        self._graph.metadata["cross_heads"] = f"{heads.kv} {heads.size} {self._target.cache_dtype}"
        return self._attend(Kind.CROSS, [queries, None, None, self._batch.sources, self._cache], heads, name)

    def distance_bias(self, table: Array, name: str) -> Value:
        self._biases.append(self._graph.constant(table.T, name))
        return self._biases[-1]

    def _format(self, weight: Array, role: Role) -> Format:
        if bits := self._target.bits(role):
            return Format.INT8 if bits == 8 else Format.INT4
        return Format.FP16 if self._target.precision == "fp16" else exact_format(weight)

    @property
    def _cache(self) -> Value | None:
        return self._batch.cache if isinstance(self._batch, PagedBatch) else None

    def _attend(self, kind: Kind, inputs: list[Value | None], heads: Heads, name: str, **attributes: Any) -> Value:
        if heads.size > _LARGEST_HEAD:
            raise NotNativeError(f"{name} has heads of more than {_LARGEST_HEAD:,} features")
        attributes |= {"heads": heads.count, "kv_heads": heads.kv, "size": heads.size, "scale": heads.score_scale}
        dtype = self._target.cache_dtype
        attributes |= {"offset": self._filled[kind], "half": int(dtype == np.float16)}
        if isinstance(self._batch, PagedBatch):
            self._filled[kind] += layer_bytes(heads.kv, heads.size, dtype)
            self._batch.set_block_bytes(max(self._filled.values()))  # a block serves a sequence or a source
        return self._graph.op(ATTENTION, *inputs, name=name, width=heads.widths[0], kind=int(kind), **attributes)

    def _make_tables(self, rotary: Rotary | None) -> list[Value | None]:
        return [self._graph.constant(table, "rotary") for table in rotary.tables()] if rotary else [None, None]
