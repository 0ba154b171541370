"""The layers that an architecture writes its forward pass with."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from modelyard.errors import ModelError
from modelyard.graphs.batch import Batch, DecoderBatch, EncoderBatch, PagedBatch
from modelyard.graphs.graph import Array, Value
from modelyard.graphs.heads import DeltaHeads, Experts, Heads, Rotary, Routing, Scoring
from modelyard.graphs.native.operators import NativeOperators
from modelyard.graphs.native.pruning import keep_rows
from modelyard.graphs.portable.operators import PortableOperators
from modelyard.graphs.precision import Role, Target
from modelyard.graphs.rotation import Rotation

Activation = Literal["gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu", "swish"]

_ACTIVATIONS: dict[Activation, tuple[str, dict[str, Any]]] = {
    "gelu": ("com.microsoft:Gelu", {}),
    "gelu_fast": ("com.microsoft:FastGelu", {}),
    "gelu_new": ("com.microsoft:FastGelu", {}),
    "gelu_pytorch_tanh": ("com.microsoft:FastGelu", {}),
    "quick_gelu": ("com.microsoft:QuickGelu", {"alpha": 1.702}),
    "relu": ("Relu", {}),
    "silu": ("com.microsoft:QuickGelu", {"alpha": 1.0}),
    "swish": ("com.microsoft:QuickGelu", {"alpha": 1.0}),
}


class Linear(NamedTuple):
    """A linear layer whose arrays the architecture has arranged itself. `weight` is [out, in]."""

    name: str
    weight: Array
    bias: Array | None = None


class Builder:
    """Adds layers to a graph. They take their weights from the checkpoint, by names relative to the builder's path.

    Values are [tokens, width], and can be added and multiplied. The builder chooses the fused operators, and applies
    the precision and the device; an architecture only marks a part's `Role`.
    """

    def __init__(self, batch: Batch, weights: Mapping[str, Array], target: Target) -> None:
        self._batch = batch
        self._graph = batch.graph
        self._weights = weights
        self._target = target
        self._operators = (NativeOperators if target.kernels == "native" else PortableOperators)(batch, target)
        # A table stays as it is stored: it is exact, and rows that are never looked up are never read from disk.
        self._table = functools.cache(lambda name: batch.graph.constant(weights[f"{name}.weight"], name))
        self._rotate = Rotation(batch)
        self._path = ""
        self._role = Role.PLAIN

    def at(self, path: str = "", role: Role = Role.PLAIN) -> Self:
        """A builder for a part of the model, such as `layers.0`. A role holds for everything inside that part."""
        inner = copy.copy(self)
        inner._path, inner._role = self._name(path), self._role | role
        return inner

    def has(self, name: str) -> bool:
        return self._name(name) in self._weights

    def weight(self, name: str) -> Array:
        """A tensor of the checkpoint, in the type that it is stored in."""
        array = self._weights[self._name(name)]
        # Rounding turns a NaN into some level, so it would never reach the checks on the results.
        if self._target.bits(self._role) and not np.isfinite(array).all():
            raise ModelError(f"{self._name(name)} holds numbers that are not finite, so the checkpoint is damaged.")
        return array

    def tied(self, embedding: str, head: str, tied: bool) -> tuple[str, str]:
        """The names to read the embedding and the head from. If tied, either stands in for one that is not stored."""
        if tied and not self.has(f"{head}.weight"):
            return embedding, embedding
        if tied and not self.has(f"{embedding}.weight"):
            return head, head
        return embedding, head

    @property
    def positions(self) -> Value:
        """Each token's position in its sequence."""
        return self._batch.positions

    def input(self, name: str) -> Value | None:
        """Each token's number in a further input of an encoder, such as `token_type_ids`. None if it is not taken."""
        return self._batch.inputs.get(name) if isinstance(self._batch, EncoderBatch) else None

    def positions_after(self, pad_id: int) -> Value:
        """Positions as RoBERTa counts them: from `pad_id` + 1, and `pad_id` itself for that token."""
        return self._encoder.positions_after(pad_id)

    def first(self, x: Value, *, alone: bool = False) -> Value:
        """Each text's first token: [texts, width]. With `alone`, nothing else may read `x`, which saves work."""
        batch = self._encoder
        return keep_rows(x, lambda: batch.first_tokens) if alone else self.op("Gather", x, batch.first_tokens)

    def marked(self, x: Value, name: str) -> Value:
        """The tokens for which the input `name` is not 0. Nothing else may read `x`."""
        return keep_rows(x, lambda: self._encoder.marked(name))

    def mean(self, x: Value) -> Value:
        """The mean of each text's tokens: [texts, width]."""
        ints, batch = self._graph.ints, self._encoder
        # ReduceSum's order of additions, and so its last bits, would depend on the padding.
        total = self.op("Gather", self.op("CumSum", batch.zero_padded(x.cast(np.float32)), ints(1)), ints(-1), axis=1)
        return self.op("Div", total, self._graph.op("ReduceSum", batch.real.cast(np.float32), ints([1])))

    def padded(self, x: Value) -> Value:
        """For operators that need whole texts: [texts, length, width], with zeros for padding. `packed` undoes it."""
        return self._encoder.zero_padded(x)

    def packed(self, x: Value) -> Value:
        return self._encoder.pack(x)

    @property
    def distances(self) -> Value:
        """From each place in a padded text to each other: [1, length, length]."""
        return self._encoder.distances

    @property
    def _encoder(self) -> EncoderBatch:
        assert isinstance(self._batch, EncoderBatch), "only a text encoder has this"
        return self._batch

    def last(self, x: Value, token: int) -> Value:
        """Each text's row at the last place where it has the id `token`: [texts, width]."""
        assert isinstance(self._batch, EncoderBatch), "only an encoder pools its tokens"
        return self.op("Gather", x, self._batch.last_tokens(token))

    def previous(self, ids: Value, start: int) -> Value:
        """For each token, the id before it in its text. A text's first token gets `start`."""
        graph, ids = self._graph, ids.cast(np.int64)
        moved = graph.op("Slice", graph.op("Pad", ids, graph.ints([1, 0])), graph.ints([0]), graph.ints([-1]))
        return graph.op("Where", self.positions.cast(bool), moved, graph.ints(start), dtype=np.int64)

    def embed(self, ids: Value, name: str, *, rows: int | None = None) -> Value:
        """Look `ids` up in `name.weight`, which must have at least `rows` rows."""
        table = self.weight(f"{name}.weight")
        if table.ndim != 2 or len(table) < (rows or 0):
            raise self._mismatch(name, table, f"{rows} rows")
        found = self._graph.op(
            "Gather", self._table(self._name(name)), ids, name=self._name(name), width=table.shape[1]
        )
        return found.cast(self._target.dtype(self._role))

    def linear(self, x: Value, *layers: str | Linear, bias: bool = False) -> Value:
        """Apply `layer.weight`, and `layer.bias` if `bias` is set. Several layers run as one product, side by side."""
        return self._product(x, [self._read_linear(each, bias) if isinstance(each, str) else each for each in layers])

    def head(
        self, x: Value, name: str, *, gain: Array | None = None, shortlisted: bool = True, bias: Array | None = None
    ) -> Value:
        """The output head, applied to those tokens alone whose logits are wanted.

        Give the last norm's `gain` if it makes a few features so large that rounding would lose their neighbours.
        `bias` takes the place of `name.bias`, for a checkpoint that stores it elsewhere.
        `shortlisted` is accepted for older plugins, and has no effect: every logit is always computed in full.
        """
        assert isinstance(self._batch, DecoderBatch | PagedBatch), "only a decoder has a head"
        wanted = self._graph.op("Gather", x, self._batch.wanted, width=x.width)
        g, shift = self.at(role=Role.SENSITIVE), None
        if gain is not None and self._target.bits(g._role):
            shift = np.sqrt(np.abs(gain.astype(np.float32))).clip(min=0.01)  # the weights take half of the range
        layer = self._read_linear(name, bias is None and self.has(f"{name}.bias"))
        return g._product(wanted, [layer if bias is None else layer._replace(bias=bias)], shift)

    def layer_norm(self, x: Value, name: str, epsilon: float, *, bias: bool = True) -> Value:
        return self._norm(x, name, epsilon, ["weight", "bias" if bias else None])

    def rms_norm(
        self, x: Value, name: str, epsilon: float, *, head_size: int | None = None, offset: float = 0
    ) -> Value:
        """With `head_size`, each head is normalised by itself. The gain is `name.weight` plus `offset`."""
        return self._norm(x, name, epsilon, ["weight"], head_size, offset)

    def activation(self, x: Value, kind: Activation) -> Value:
        op, attributes = _ACTIVATIONS[kind]
        return self.op(op, x.cast(self._target.dtype(self._role)), **attributes)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        self._check_widths([x], [sum(widths)])
        return self._graph.split(x, widths, self._path)

    def attention(
        self,
        *qkv: Value,
        heads: Heads,
        bias: Value | None = None,
        rotary: Rotary | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> Value:
        """Self-attention over queries, keys and values, given apart or side by side in one value.

        In a decoder it is causal and cached. With a `window`, a token sees only those less than that far from it.
        `soft_cap` turns each score into soft_cap * tanh(score / soft_cap), before `bias` is added.
        """
        self._check_widths(qkv, heads.widths if len(qkv) > 1 else [sum(heads.widths)])
        if heads.count % heads.kv:
            raise ModelError(f"{self._path}: {heads.count} query heads cannot share {heads.kv} key heads evenly.")
        if rotary and not self._operators.rotates(rotary, heads):
            *turning, values = qkv if len(qkv) > 1 else self.split(qkv[0], heads.widths)
            qkv, rotary = (*(self._rotate(x, heads.size, rotary) for x in turning), values), None
        return self._operators.attention(qkv, heads, self._path, Scoring(bias, rotary, window, soft_cap))

    def cross_attention(self, queries: Value, *, heads: Heads, length: int | None = None) -> Value:
        """Attend to the encoder. The n-th call reads the n-th pair of keys and values that `memory` returned.

        If every source has the same `length`, no mask is needed.
        """
        assert isinstance(self._batch, DecoderBatch | PagedBatch), "only a decoder attends to an encoder"
        self._check_widths([queries], heads.widths[:1])
        return self._operators.cross_attention(queries, heads, self._path, length)

    def experts(self, x: Value, scores: Value, layers: Sequence[str], routing: Routing) -> Value:
        """Each token goes through the MLPs that it `scores` highest, weighted by the softmax of those scores.

        Expert n computes down(silu(gate(x)) * up(x)). `layers` name these three, in that order, under the path `n`.
        """
        self._check_widths([scores], [routing.total])
        if routing.chosen > routing.total:
            raise ModelError(f"{self._path}: a token cannot choose {routing.chosen} of {routing.total} experts.")
        sample = self.weight(f"0.{layers[0]}.weight")
        inner, dtype, shape = len(sample), sample.dtype, (len(sample), x.width)

        def read(layer: str, shape: tuple[int | None, ...]) -> Iterator[Array]:
            for name in (f"{expert}.{layer}" for expert in range(routing.total)):
                if (weight := self.weight(f"{name}.weight")).shape != shape or weight.dtype != dtype:
                    raise self._mismatch(name, weight, f"{list(shape)} in {dtype}")
                yield weight

        matrices = [functools.partial(read, *each) for each in zip(layers, (shape, shape, shape[::-1]), strict=True)]
        x, experts = x.cast(self._target.dtype(self._role)), Experts(routing, inner, dtype, matrices)
        return self._operators.experts(x, scores, experts, self._path, self._role)

    def causal_convolution(self, x: Value, name: str, *, bias: bool = False) -> Value:
        """In a decoder: each feature becomes a sum of its own last values, by `name.weight` of [features, 1, taps]."""
        _, weight, added = self._read_linear(name, bias)
        if weight.ndim != 3 or weight.shape[:2] != (x.width, 1) or weight.shape[2] < 2:
            raise self._mismatch(name, weight, f"[{x.width}, 1, 2 or more]")
        return self._operators.convolution(x, weight[:, 0].T, added, self._name(name))

    def delta_rule(self, qkv: Value, decays: Value, strengths: Value, heads: DeltaHeads) -> Value:
        """In a decoder: linear attention by the gated delta rule, with Gated DeltaNet's `A_log` and `dt_bias`.

        `decays` and `strengths` have a number for each value head, before its softplus or sigmoid.
        """
        count, arrays = heads.value_count, {name: self.weight(name).astype(np.float32) for name in ("A_log", "dt_bias")}
        self._check_widths([qkv, decays, strengths], [2 * heads.key_count * heads.key_size + heads.width, count, count])
        for name, array in arrays.items():
            if array.shape != (count,) or count % heads.key_count:
                raise self._mismatch(name, array, f"{count} value heads, shared evenly by {heads.key_count} key heads")
        return self._operators.delta_rule(
            qkv, [decays, strengths], arrays["A_log"], arrays["dt_bias"], heads, self._path
        )

    def distance_bias(self, table: Array) -> Value:
        """A `bias` for attention, from a [2 * reach + 1, heads] table for keys at -reach to +reach from the query."""
        typed = table.astype(self._target.dtype(self._role))
        return self._operators.distance_bias(typed, self._name("distance_bias"))

    def constant(self, array: Array, name: str = "constant") -> Value:
        """An array in the graph. Floats get the activations' type."""
        typed = array if array.dtype.kind in "biu" else array.astype(self._target.dtype(self._role))
        return self._graph.constant(typed, self._name(name))

    def op(self, op: str, x: Value, *inputs: Value | None, **attributes: Any) -> Value:
        """Any other ONNX operator, as `Tanh` or `com.microsoft:BiasGelu`. Pass `width` if it changes the width."""
        return self._graph.op(op, x, *inputs, **{"name": self._path, "width": x.width, **attributes})

    def _product(self, x: Value, parts: Sequence[Linear], shift: Array | None = None) -> Value:
        """`shift` multiplies each input's weights, and divides the input."""
        for part in parts:
            if part.weight.shape[1:] != (x.width,):
                raise self._mismatch(part.name, part.weight, f"{x.width} inputs")
            if part.bias is not None and part.bias.shape != part.weight.shape[:1]:
                raise self._mismatch(f"{part.name}.bias", part.bias, f"{len(part.weight)} features")
        name = self._name("+".join(part.name for part in parts[:3]) + "+..." * (len(parts) > 3))
        weight = np.concatenate([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
        bias = None
        if any(part.bias is not None for part in parts):
            biases = [np.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
            bias = np.concatenate([each.astype(np.float32) for each in biases])
        return self._operators.product(x.cast(self._target.dtype(self._role)), weight, bias, name, self._role, shift)

    def _norm(
        self,
        x: Value,
        name: str,
        epsilon: float,
        parameters: list[str | None],
        head_size: int | None = None,
        offset: float = 0,
    ) -> Value:
        old = {"weight": "gamma", "bias": "beta"} if self.has(f"{name}.gamma") else {}  # names from TensorFlow
        gain, *rest = (
            self.weight(f"{name}.{old.get(each, each)}") if each else np.zeros(x.width or 0) for each in parameters
        )
        if gain.shape != (head_size or x.width,):
            raise self._mismatch(name, gain, f"{head_size or x.width} features")
        return self._operators.norm(x, [gain.astype(np.float32) + offset, *rest], self._name(name), epsilon)

    def _check_widths(self, values: Sequence[Value], widths: Sequence[int]) -> None:
        for value, width in zip(values, widths, strict=True):
            if value.width != width:
                raise ModelError(f"{self._path} has {value.width} features where config.json implies {width}.")

    def _read_linear(self, name: str, bias: bool) -> Linear:
        return Linear(name, self.weight(f"{name}.weight"), self.weight(f"{name}.bias") if bias else None)

    def _name(self, name: str) -> str:
        return f"{self._path}.{name}".strip(".")

    def _mismatch(self, name: str, array: Array, expected: str) -> ModelError:
        return ModelError(f"{self._name(name)} has the shape {list(array.shape)}, where the model needs {expected}.")
