"""Attention, on ONNX Runtime's fused operators."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelyard.graphs.batch import DecoderBatch, EncoderBatch, FrameBatch
from modelyard.graphs.graph import Graph, Shape, Value
from modelyard.graphs.heads import Heads, Rotary, Scoring
from modelyard.graphs.precision import Target


class FullAttention:
    """An encoder's self-attention: every real token of a row sees all the others."""

    def __init__(self, batch: EncoderBatch | FrameBatch, target: Target) -> None:
        self._batch = batch
        self._on_cpu = target.device == "cpu"
        self._mask = batch.real.cast(np.int32) if isinstance(batch, EncoderBatch) else None
        self._masked, self._windowed = functools.cache(self._add_mask), functools.cache(self._add_window)

    def __call__(self, qkv: Sequence[Value], heads: Heads, name: str, scoring: Scoring) -> Value:
        batch, (bias, _, window, soft_cap) = self._batch, scoring
        if not self._on_cpu:  # whoever runs the graph bounds the size of the scores
            batch.graph.metadata["heads"] = str(max(heads.count, int(batch.graph.metadata.get("heads", 0))))
        q, k, v = qkv if len(qkv) > 1 else batch.graph.split(qkv[0], heads.widths, name)
        padded = [batch.pad(x) for x in (q, _repeat_heads(k, heads), _repeat_heads(v, heads))]
        bias = self._windowed(bias, window, q.dtype) if window else bias
        # On a CPU the standard operator takes half the time that MultiHeadAttention with a mask does. Without a mask,
        # MultiHeadAttention gets the flash kernel.
        if not (soft_cap or (self._on_cpu and self._mask)):
            return batch.pack(_multi_head(*padded, heads=heads, name=name, mask=self._mask, bias=bias))
        shape: dict[str, Any] = {"q_num_heads": heads.count, "kv_num_heads": heads.count, "scale": heads.score_scale}
        shape |= {"softcap": float(soft_cap)} if soft_cap else {}
        mask = self._masked(bias, q.dtype) if self._mask else bias
        return batch.pack(batch.graph.op("Attention", *padded, mask, name=name, width=heads.widths[0], **shape))

    def _add_mask(self, bias: Value | None, dtype: np.dtype[np.floating]) -> Value:
        """What to add to the scores: [rows, heads or 1, columns, keys]."""
        batch, graph = self._batch, self._batch.graph
        per_key = (batch.real.cast(dtype) + -1) * -_masked_score(dtype)
        mask = graph.op("Unsqueeze", per_key, graph.ints([1, 2]))
        if bias is not None:
            return mask + bias
        return graph.op("Expand", mask, graph.op("Shape", batch.distances, dtype=np.int64))

    def _add_window(self, bias: Value | None, window: int, dtype: np.dtype[np.floating]) -> Value:
        graph = self._batch.graph
        far = graph.op("GreaterOrEqual", graph.op("Abs", self._batch.distances), graph.ints(window), dtype=bool)
        mask = graph.op("Unsqueeze", far.cast(dtype) * (_masked_score(dtype) / 2), graph.ints([1]))
        return mask if bias is None else mask + bias


def _repeat_heads(x: Value, heads: Heads) -> Value:
    """Give each query head its own copy of the keys or values that it shares."""
    if heads.kv == heads.count:
        return x
    columns = np.arange(heads.widths[1]).reshape(heads.kv, -1).repeat(heads.count // heads.kv, axis=0).ravel()
    return x.graph.op("Gather", x, x.graph.constant(columns), axis=1, width=len(columns))


class CrossAttention:
    """A decoder's attention to its encoder. Each layer's keys and values are inputs, computed once for a source.

    The queries of all the rows that share a source, as beams do, read it together.
    """

    def __init__(self, batch: DecoderBatch) -> None:
        self._batch = batch
        self._layers = 0

    def __call__(self, queries: Value, heads: Heads, name: str, length: int | None) -> Value:
        graph = self._batch.graph
        shape: Shape = ["sources", heads.count, length or "source_length", heads.size]
        memory = [graph.input(f"cross.{self._layers}.{kind}", queries.dtype, shape) for kind in ("key", "value")]
        self._layers += 1
        token_at_place, place_of_token = self._by_source
        grouped = graph.op("Gather", queries, token_at_place)
        result = _multi_head(grouped, *memory, heads=heads, name=name, mask=None if length else self._mask)
        return graph.op("Gather", graph.op("Flatten", result, axis=2), place_of_token, width=result.width)

    @functools.cached_property
    def _mask(self) -> Value:
        return self._batch.graph.input("cross_mask", np.int32, ["sources", "source_length"])

    @functools.cached_property
    def _by_source(self) -> tuple[Value, Value]:
        """The tokens of each source, [sources, most tokens], and each token's place among those."""
        graph = self._batch.graph
        source = self._batch.per_token(graph.input("source_indices", np.int32, ["batch"]))
        sources = graph.op("Range", graph.ints(0), graph.op("ReduceMax", source, keepdims=0) + 1, graph.ints(1))
        owns = graph.op("Equal", graph.op("Unsqueeze", sources, graph.ints([1])), source, dtype=bool).cast(np.int64)
        counts = graph.op("CumSum", owns, graph.ints(1))
        most = graph.op("Reshape", graph.op("ReduceMax", counts), graph.ints([1]))
        rank = graph.op("ReduceSum", counts * owns, graph.ints([0]), keepdims=0) + -1
        place_of_token = graph.op("Mul", source, most) + rank
        tokens = graph.op("CumSum", source * 0 + 1, graph.ints(0), exclusive=1)
        unused = graph.op("Expand", graph.ints(0), graph.op("Shape", sources) * most)
        token_at_place = graph.op("ScatterElements", unused, place_of_token, tokens)  # no two tokens share a place
        shape = graph.op("Concat", graph.ints([-1]), most, axis=0)
        return graph.op("Reshape", token_at_place, shape), place_of_token


def _multi_head(*qkv: Value, heads: Heads, name: str, mask: Value | None = None, bias: Value | None = None) -> Value:
    return qkv[0].graph.op(
        "com.microsoft:MultiHeadAttention",
        *qkv,
        None,
        mask,
        bias,
        name=name,
        width=heads.widths[0],
        num_heads=heads.count,
        scale=heads.score_scale,
        mask_filter_value=_masked_score(qkv[0].dtype),
    )


def _masked_score(dtype: np.dtype[np.floating]) -> float:
    """The customary -10,000 is within reach of T5's unscaled scores."""
    return float(np.finfo(dtype).min / 2)


class CachedAttention:
    """Causal self-attention. Each layer gets a key and a value input, which the caller also binds as its outputs."""

    def __init__(self, batch: DecoderBatch) -> None:
        self._batch = batch
        self._layers = 0
        self._tables = functools.cache(self._make_tables)

    def __call__(self, qkv: Sequence[Value], heads: Heads, name: str, scoring: Scoring) -> Value:
        batch, graph, (bias, rotary, window, soft_cap) = self._batch, self._batch.graph, scoring
        # The kernel wants heads in multiples of 8 features, or 16 with rotary. Zeros change no score.
        halves = 2 if rotary else 1
        size = heads.size + -heads.size % (8 * halves)
        parts = [batch.pad(_resize_heads(graph, part, heads.size, size, halves)) for part in qkv]
        dtype = parts[0].dtype
        shape: Shape = ["batch", heads.kv, "capacity", size]
        pasts = [graph.input(f"past.{self._layers}.{kind}", dtype, shape) for kind in ("key", "value")]
        result = graph.op(
            "com.microsoft:GroupQueryAttention",
            *[*parts, None, None][:3],
            *pasts,
            batch.last_positions,
            batch.key_count,
            *(self._tables(rotary, size, dtype) if rotary else (None, None)),
            None,
            bias,
            *[None] * 5,
            batch.new_lengths,
            name=name,
            width=heads.count * size,
            num_heads=heads.count,
            kv_num_heads=heads.kv,
            scale=heads.score_scale,
            do_rotary=int(rotary is not None),
            local_window_size=window or -1,
            softcap=float(soft_cap or 0),
        )
        for kind in ("key", "value"):
            graph.output(f"present.{self._layers}.{kind}", graph.further_output(result), shape)
        self._layers += 1
        return _resize_heads(graph, batch.pack(result), size, heads.size, halves)

    def _make_tables(self, rotary: Rotary, size: int, dtype: np.dtype[np.floating]) -> tuple[Value, ...]:
        padding = [(0, 0), (0, size // 2 - len(rotary.frequencies))]
        return tuple(
            self._batch.graph.constant(np.pad(table, padding).astype(dtype), f"rotary.{name}")
            for name, table in zip(("cos", "sin"), rotary.tables(), strict=True)
        )


def _resize_heads(graph: Graph, x: Value, size: int, new_size: int, parts: int) -> Value:
    """Pad or trim the end of each of a head's `parts`."""
    if size == new_size:
        return x
    assert x.width is not None
    split = graph.op("Reshape", x, graph.ints([0, -1, size // parts]))
    resized = graph.op("Pad", split, graph.ints([0, 0, 0, 0, 0, (new_size - size) // parts]))
    return graph.op("Flatten", resized, axis=1, width=x.width // size * new_size)
