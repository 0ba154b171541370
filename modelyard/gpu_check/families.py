"""The families of operators that portable graphs use, each as a few layers on random weights.

They are written on the `Builder`, so they hold the very nodes that models get. No layer feeds another that could hide
its mistakes, and a family has a variant to itself where CUDA has another kernel for it that few models need.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from modelyard.config import Precision
from modelyard.graphs import Activation, Builder, DeltaHeads, Heads, Linear, Rotary, Routing, Value
from modelyard.graphs.graph import Array
from modelyard.hub.onnx_files import read_model

BASICS = "basics"
VOCABULARY = 300
SOURCE_LENGTH = 300

_WIDTH = 128
_HEADS = Heads(2, 64)
_ROUTING = Routing(8, 2, normalised=True)
_DELTA = DeltaHeads(1, 128, 2, 128)
_POSITIONS = 1200


class Trial(NamedTuple):
    layers: Callable[[Builder, Value], Iterable[Value]]  # from token ids to the values that are compared
    precision: Precision = "fp16"
    decoder: bool = False


class Family(NamedTuple):
    sign: str  # what shows that a graph needs it: one of the names that `_signs` gives
    trials: Sequence[Trial]


def noise(name: str, *shape: int) -> Array:
    """Normal numbers that fp16 holds exactly."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return random.standard_normal(shape, np.float32).astype(np.float16).astype(np.float32)


def weights() -> dict[str, Array]:
    shapes = {"norm.weight": [_WIDTH], "norm.bias": [_WIDTH], "head_norm.weight": [32], "taps.weight": [_WIDTH, 1, 4]}
    shapes |= {"taps.bias": [_WIDTH], "A_log": [_DELTA.value_count], "dt_bias": [_DELTA.value_count]}
    experts = [f"{expert}.{layer}.weight" for expert in range(_ROUTING.total) for layer in ("gate", "up", "down")]
    found = {name: noise(name, *shape) for name, shape in shapes.items()}
    return found | {name: noise(name, _WIDTH, _WIDTH) / 8 for name in experts}


def _features(g: Builder, tokens: Value, width: int = _WIDTH, name: str = "x") -> Value:
    return g.op("Gather", g.constant(noise(name, VOCABULARY, width)), tokens)


def _product(g: Builder, x: Value, width: int = _WIDTH) -> Value:
    return g.linear(x, Linear("linear", noise("weight", width, _WIDTH) / 8, noise("bias", width)))


def _basics(g: Builder, tokens: Value) -> Iterator[Value]:
    x = _features(g, tokens)
    yield from g.split(_product(g, x, 200), [120, 80])
    for norm in (partial(g.layer_norm, name="norm", epsilon=1e-5), partial(g.rms_norm, name="norm", epsilon=1e-5)):
        yield norm(x)
        yield norm(total := x + _features(g, tokens, name="y"))
        yield total * x
    yield g.rms_norm(x, "head_norm", 1e-5, head_size=32)
    yield from (g.activation(x, kind) for kind in get_args(Activation))
    yield from (g.op(op, x) for op in ("Tanh", "Sigmoid"))
    yield g.op("Sqrt", x * x + 1)
    yield from (g.first(x), g.last(x, 7), g.mean(x * x), _features(g, g.previous(tokens, 0)))
    yield g.op("Gather", g.constant(noise("positions", _POSITIONS, 16)), g.positions_after(1))


def _products(g: Builder, tokens: Value) -> Iterator[Value]:
    x = _features(g, tokens)
    yield from (_product(g, x), _product(g, x, 77))


def _rotary(size: int, **more: Any) -> Rotary:
    return Rotary(Rotary.base_frequencies(1e4, size), _POSITIONS, **more)


def _attend(g: Builder, tokens: Value, heads: Heads = _HEADS, **scoring: Any) -> Iterator[Value]:
    yield g.attention(_features(g, tokens, sum(heads.widths)), heads=heads, **scoring)


def _biased(g: Builder, tokens: Value) -> Iterator[Value]:
    yield from _attend(g, tokens, bias=g.distance_bias(2 * noise("bias", 33, _HEADS.count)))


def _attention(g: Builder, tokens: Value) -> Iterator[Value]:
    yield from _attend(g, tokens, Heads(2, 32))
    yield from _attend(g, tokens, Heads(2, 64, 1), window=65, rotary=_rotary(64))
    yield from _biased(g, tokens)
    whole = g.padded(_features(g, tokens))  # as recordings and images come: with no mask
    yield g.packed(g.op("com.microsoft:MultiHeadAttention", whole, whole, whole, num_heads=2, scale=0.03))


def _cached_attention(g: Builder, tokens: Value) -> Iterator[Value]:
    yield from _attend(g, tokens)
    yield from _attend(g, tokens, Heads(4, 128, 1), rotary=_rotary(128))
    yield from _attend(g, tokens, Heads(3, 24, 1), rotary=_rotary(24))
    turning = _rotary(16, while_short=Rotary(Rotary.base_frequencies(100, 16), 64))
    yield from _attend(g, tokens, Heads(2, 64, 1), rotary=turning)


def _cross_attention(g: Builder, tokens: Value) -> Iterator[Value]:
    yield from (g.cross_attention(_features(g, tokens), heads=_HEADS, length=each) for each in (None, SOURCE_LENGTH))


def _distance_scores(g: Builder, tokens: Value) -> Iterator[Value]:
    ints = tokens.graph.ints
    scores = g.op("MatMul", g.padded(_features(g, tokens)), g.constant(noise("table", _WIDTH, VOCABULARY)))
    wanted = g.op("Abs", g.op("Sub", tokens, g.constant(np.arange(0, VOCABULARY, 10)[:, None]), width=None))
    wanted = g.op("Sub", wanted, g.op("ReduceMin", g.op("Reshape", wanted, ints([-1]))))
    yield g.op("GatherElements", g.packed(scores), g.op("Transpose", wanted), axis=1, width=VOCABULARY // 10)


def _convolutions(g: Builder, tokens: Value) -> Iterator[Value]:
    ints, bias = tokens.graph.ints, g.constant(noise("bias", 32))
    frames = g.op("Transpose", g.padded(_features(g, tokens)), perm=[0, 2, 1])
    frames = g.op("Conv", frames, g.constant(noise("1-D", 32, _WIDTH, 3)), bias, pads=[1, 1], strides=[2], width=32)
    yield g.op("Flatten", g.op("Transpose", frames, perm=[0, 2, 1]), axis=2)
    images = g.op("Reshape", _features(g, tokens, 3 * 12 * 12), ints([-1, 3, 12, 12]))
    images = g.op("Conv", images, g.constant(noise("2-D", 32, 3, 3, 3)), bias, pads=[1] * 4, width=32)
    images = g.op("MaxPool", images, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield from (g.op("Flatten", images, width=32 * 6 * 6), g.op("Flatten", g.op("GlobalAveragePool", images)))


def _experts(g: Builder, tokens: Value) -> Iterator[Value]:
    ranks = noise("router", VOCABULARY, _ROUTING.total).argsort() / 2  # no rounding can change their order
    x, scores = _features(g, tokens), g.op("Gather", g.constant(ranks), tokens)
    for routing in (_ROUTING, _ROUTING._replace(chosen=3, normalised=False)):
        yield g.experts(x, scores, ("gate", "up", "down"), routing)


def _causal_convolution(g: Builder, tokens: Value) -> Iterator[Value]:
    yield g.causal_convolution(_features(g, tokens), "taps", bias=True)


def _delta_rule(g: Builder, tokens: Value) -> Iterator[Value]:
    qkv = _features(g, tokens, 2 * _DELTA.key_count * _DELTA.key_size + _DELTA.width)
    decays, strengths = (_features(g, tokens, _DELTA.value_count, name) for name in ("decays", "strengths"))
    yield g.delta_rule(qkv + 0.5, decays + -4, strengths, _DELTA)  # so that the state matters, and lasts for long


def _both(layers: Callable[[Builder, Value], Iterable[Value]], *precisions: Precision) -> list[Trial]:
    return [Trial(layers, precision) for precision in precisions or ("fp16", "fp32")]


def _decoding(layers: Callable[..., Iterable[Value]], **scoring: Any) -> list[Trial]:
    return [Trial(partial(layers, **scoring), decoder=True)]


FAMILIES = {
    BASICS: Family("", _both(_basics)),
    "quantised products": Family("MatMulNBits", _both(_products, "int8", "int4")),
    "attention": Family("MultiHeadAttention", _both(_attention)),
    "soft-capped attention": Family("Attention", _both(partial(_attend, soft_cap=1))),
    "distance scores": Family("GatherElements", _both(_distance_scores)),
    "convolutions": Family("Conv", _both(_convolutions)),
    "cached attention": Family("GroupQueryAttention", _decoding(_cached_attention)),
    "cached attention with a window": Family("window", _decoding(_attend, rotary=_rotary(64), window=20)),
    "cached attention with a soft cap": Family("soft cap", _decoding(_attend, soft_cap=1)),
    "cached attention with a bias": Family("bias", _decoding(_biased)),
    "cached attention with wide heads": Family("wide heads", _decoding(_attend, heads=Heads(2, 256, 1))),
    "cross-attention": Family("source_indices", _decoding(_cross_attention)),
    "experts": Family("MoE", [Trial(_experts)]),
    "quantised experts": Family("QMoE", _both(_experts, "int8", "int4")),
    "causal convolution": Family("state.0", _decoding(_causal_convolution)),
    "gated delta rule": Family("GatedDeltaNet", _decoding(_delta_rule)),
}


def needed_by(paths: Iterable[Path]) -> list[str]:
    """The families that the graphs in some files use."""
    signs = {"", *(sign for path in paths for sign in _signs(path))}
    return [name for name, family in FAMILIES.items() if family.sign in signs]


def _signs(path: Path) -> Iterator[str]:
    """The names of a graph's inputs and operators, and the variants of its cached attention."""
    graph = read_model(path).graph
    shapes = {port.name: [size.dim_value for size in port.type.tensor_type.shape.dim] for port in graph.input}
    yield from shapes
    for node in graph.node:
        yield node.op_type
        if node.op_type == "GroupQueryAttention":
            numbers = {each.name: each.i or each.f for each in node.attribute}
            variants = {
                "window": numbers.get("local_window_size", 0) > 0,
                "soft cap": numbers.get("softcap"),
                "bias": any(node.input[10:11]),
                "wide heads": any(size > 128 for past in node.input[3:4] for size in shapes.get(past, [])[3:]),
            }
            yield from filter(variants.get, variants)
