"""The ways to multiply activations by an [out, in] weight: as floats, as blocks of few bits, or as rows of integers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from modelyard.graphs.graph import Array, Graph, Value
from modelyard.graphs.precision import hadamard

_MIXED = 32  # features that a rotation mixes. Twice as many would cost twice the time, and gain little

# Weights that share a scale. 8 bits can afford larger blocks, which run a fifth faster.
BLOCK_SIZES = {8: 64, 4: 32}


def float_product(x: Value, weight: Array, bias: Value | None, name: str) -> Value:
    matrix = x.graph.constant(weight.astype(x.dtype, copy=False), name)
    return x.graph.op("Gemm", x, matrix, bias, name=name, width=len(weight), transB=1)


def block_product(x: Value, weight: Array, bias: Value | None, name: str, bits: int) -> Value:
    """The quickest for a few tokens, where the time goes on reading the weights."""
    graph, (width, depth) = x.graph, weight.shape
    levels, scales = _in_parts(round_blocks, weight, bits)
    stored = graph.constant(levels, name), graph.constant(scales.astype(x.dtype), f"{name}.scales")
    # Level 4 rounds activations to 8 bits, block by block. Without it a CPU is up to 50 times slower.
    layout = {"K": depth, "N": width, "bits": bits, "block_size": BLOCK_SIZES[bits], "accuracy_level": 4}
    return graph.op("com.microsoft:MatMulNBits", x, *stored, None, None, bias, name=name, width=width, **layout)


class RowProducts:
    """The quickest for many tokens on a CPU: 8-bit products, with one scale for each token and each output feature.

    A few features are far larger than the rest, and one scale would round the rest away. So activations and weights
    are both rotated first, which spreads those features over their neighbours and leaves the product as it is.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._rounded = functools.cache(self._round)  # layers that read the same value share it

    def __call__(self, x: Value, weight: Array, bias: Value | None, name: str) -> Value:
        graph, (x_levels, x_scales) = self._graph, self._rounded(x)
        levels, scales = _in_parts(round_rows, weight, _rotation(x))
        inputs = x_levels, graph.constant(levels.T, name), x_scales, graph.constant(scales, f"{name}.scales")
        op, (_, zero) = "com.microsoft:MatMulIntegerToFloat", self._grid
        result = graph.op(op, *inputs, zero, name=name, dtype=np.float32, width=len(weight))
        return result if bias is None else result + bias  # the operator would add it before the rows' scales apply

    def _round(self, x: Value) -> tuple[Value, Value]:
        """Its levels, and a scale for each token."""
        graph, rotation, (step, zero) = self._graph, _rotation(x), self._grid
        groups = graph.op("Reshape", x, graph.ints([-1, len(rotation)]))
        x = graph.op("Reshape", graph.op("MatMul", groups, graph.constant(rotation)), graph.ints([-1, x.width or 0]))
        largest = graph.op("ReduceMax", graph.op("Abs", x), graph.ints([1]))
        return graph.op("QuantizeLinear", graph.op("Div", x, largest), step, zero, dtype=np.uint8), largest * step

    @functools.cached_property
    def _grid(self) -> tuple[Value, Value]:
        """The step between levels, and the level of zero.

        Without VNNI, x86 adds pairs of products in 16 bits, and saturates. The graph tries the worst case whenever it
        runs, and then takes half of the levels, so one file is right on every processor.
        """
        graph = self._graph
        worst = graph.constant(np.full((2, 4), 255, np.uint8)), graph.constant(np.full((4, 2), 127, np.int8))
        total = graph.op("ReduceMin", graph.op("MatMulInteger", *worst, dtype=np.int32), keepdims=0)
        whole = graph.op("Equal", total, graph.constant(np.array(4 * 255 * 127, np.int32)), dtype=bool).cast(np.int64)
        steps, zeros = np.array([1 / 63, 1 / 127], np.float32), np.array([64, 128], np.uint8)
        return graph.op("Gather", graph.constant(steps), whole), graph.op("Gather", graph.constant(zeros), whole)


def _rotation(x: Value) -> Array:
    return hadamard(math.gcd(_MIXED, x.width or 1))


def _in_parts(convert: Callable[..., tuple[Array, Array]], weight: Array, setting: Any) -> tuple[Array, Array]:
    rows = 1024  # at a time, so that the temporaries stay in the processor's cache
    parts = [convert(weight[row : row + rows].astype(np.float32), setting) for row in range(0, len(weight), rows)]
    return np.concatenate([levels for levels, _ in parts]), np.concatenate([scales for _, scales in parts])


def round_blocks(weight: Array, bits: int) -> tuple[Array, Array]:
    """In MatMulNBits' layout: [out, blocks, bytes], and a scale for each block."""
    blocks = np.pad(weight, [(0, 0), (0, -weight.shape[1] % BLOCK_SIZES[bits])])
    blocks = blocks.reshape(len(weight), -1, BLOCK_SIZES[bits])
    zero = 1 << (bits - 1)
    # There is one more level below zero than above it. A signed scale gives that level to the block's extreme value.
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2, keepdims=True), axis=2)
    scales = extremes / -zero
    blocks /= np.where(scales == 0, 1, scales)
    levels = (np.rint(blocks).clip(-zero, zero - 1) + zero).astype(np.uint8)
    if bits == 4:
        levels = levels[..., 0::2] | levels[..., 1::2] << 4
    return levels, scales[..., 0]


def round_rows(weight: Array, rotation: Array) -> tuple[Array, Array]:
    """Signed bytes, and a scale for each row, after each run of neighbouring inputs has gone through `rotation`."""
    rotated = (weight.reshape(-1, len(rotation)) @ rotation).reshape(weight.shape)
    scales = np.abs(rotated).max(axis=1, keepdims=True) / 127
    return np.rint(rotated / np.where(scales == 0, 1, scales)).astype(np.int8), scales[:, 0]
