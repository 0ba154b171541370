"""Lays an [out, in] weight out as the native Linear reads it. `kernels/c/products.h` draws the layout."""

import enum
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from modelyard.graphs.graph import Array
from modelyard.graphs.precision import hadamard

PANEL = 16  # outputs
BLOCK = 32  # inputs
_PANELS_TOGETHER = 4  # the most that a tile reads
_PART = 1 << 17  # weights converted at a time, so that the temporaries stay in the processor's cache

# AVX2 adds 16 products in 16 bits, so their weights may be 258 long at most, of which rounding can add 2.
_LONGEST = 255.9

# The levels that a block's extreme weight is tried at. Past -8 it is clipped, so that the others get finer steps.
_EXTREMES = (-7.0, -7.5, -8.0, -8.6)


class Format(enum.IntEnum):
    FP32 = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3
    INT4 = 4


_FLOATS = {Format.BF16: ml_dtypes.bfloat16, Format.FP16: np.float16, Format.FP32: np.float32}


def exact_format(weight: Array) -> Format:
    """16 bits, if that changes no weight."""

    def survives(dtype: type) -> bool:
        with np.errstate(over="ignore"):
            return weight.dtype == dtype or all((part.astype(dtype) == part).all() for _, part in parts_of(weight))

    return next((format for format in (Format.BF16, Format.FP16) if survives(_FLOATS[format])), Format.FP32)


def stored_format(dtype: np.dtype[Any]) -> Format:
    return next(format for format, each in _FLOATS.items() if dtype == each)


def pack(weight: Array, bias: Array | None, format: Format, shift: Array | None = None) -> Array:
    """As bytes, [panels, bytes of a panel]. `shift` multiplies each input's weights first."""
    count = -(-len(weight) // (PANEL * _PANELS_TOGETHER)) * _PANELS_TOGETHER
    biases = np.zeros(count * PANEL, np.float32)
    biases[: len(weight)] = 0 if bias is None else bias
    packed = None
    for start, part in parts_of(weight):
        part = np.pad(part if shift is None else part * shift, [(0, -len(part) % PANEL), (0, -part.shape[1] % BLOCK)])
        scales, blocks = _encode(part, format)
        heads = biases[start : start + len(part)], scales
        panels = np.hstack([_bytes(each, len(part) // PANEL) for each in (*heads, blocks)])
        packed = np.zeros((count, panels.shape[1]), np.uint8) if packed is None else packed
        packed[start // PANEL :][: len(panels)] = panels
    assert packed is not None
    return packed


def parts_of(weight: Array) -> Iterator[tuple[int, Array]]:
    """Some whole panels at a time, with the first one's row."""
    rows = max(1, _PART // (PANEL * weight.shape[1])) * PANEL
    return ((start, weight[start : start + rows]) for start in range(0, len(weight), rows))


def _encode(weight: Array, format: Format) -> tuple[Array, Array]:
    """Each output's scale, and the panels' blocks."""
    ones = np.ones(len(weight), np.float32)
    if format in _FLOATS:
        values = weight.astype(_FLOATS[format], copy=False)
        return ones, _by_panel(values, np.uint16 if format is Format.FP16 else np.uint32)
    # Inputs go first, so that what is computed over a block runs along whole rows: [blocks, inputs, outputs].
    blocks = hadamard(BLOCK) * np.float32(BLOCK**-0.5) @ weight.astype(np.float32).T.reshape(-1, BLOCK, len(weight))
    return _int8(blocks) if format is Format.INT8 else _int4(blocks)


def _int8(blocks: Array) -> tuple[Array, Array]:
    squares = np.square(blocks, dtype=np.float64 if np.abs(blocks).max() > 1e18 else np.float32)
    halves = squares.reshape(len(blocks), BLOCK // 4, 2, 2, -1).sum(axis=(1, 3))  # the first two of four, and the last
    scales = np.sqrt(np.maximum(squares.max(axis=(0, 1)) / 127**2, halves.max(axis=(0, 1)) / _LONGEST**2))
    levels = (np.rint(blocks / np.where(scales == 0, 1, scales)) + 128).astype(np.uint8)
    return scales.astype(np.float32), _by_panel(levels.reshape(-1, levels.shape[2]).T, np.uint32)


def _int4(blocks: Array) -> tuple[Array, Array]:
    """Each block gets the scale with the least squared error. It is relative to its output's, and so fits in fp16."""
    sizes = np.abs(blocks).max(axis=(0, 1))
    blocks = blocks / np.where(sizes == 0, 1, sizes)
    lowest, highest = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    extremes = np.where(-lowest > highest, lowest, highest)  # there is one more level below zero than above it
    best, scales = np.zeros((2, *extremes.shape), np.float32)
    for level in _EXTREMES:
        levels = _nibbles(blocks, extremes / level)
        overlap = np.einsum("bio,bio->bo", blocks, levels)[:, None]
        fitted = overlap / np.maximum(np.einsum("bio,bio->bo", levels, levels)[:, None], 1)
        best, scales = np.maximum(fitted * overlap, best), np.where(fitted * overlap > best, fitted, scales)
    scales = scales.astype(np.float16)
    count, outputs = len(blocks), blocks.shape[2]
    halves = (_nibbles(blocks, scales.astype(np.float32)) + 8).astype(np.uint8).reshape(-1, 2, 4, outputs)
    levels = _by_panel((halves[:, 0] | halves[:, 1] << 4).reshape(-1, outputs).T, np.uint32)
    parts = levels, _by_panel(scales[:, 0].T, np.uint16)
    return sizes, np.hstack([_bytes(part, outputs // PANEL * count) for part in parts])


def _nibbles(blocks: Array, scales: Array) -> Array:
    levels: Array = blocks * (1 / np.where(np.abs(scales) < 1e-30, 1, scales))
    return np.rint(levels, out=levels).clip(-8, 7, out=levels)


def _by_panel(values: Array, unit: type) -> Array:
    """From [outputs, inputs] to [panels, inputs, outputs], where the inputs that fill a `unit` stay together."""
    units: Array = np.ascontiguousarray(values).view(unit)
    return units.reshape(-1, PANEL, units.shape[1]).transpose(0, 2, 1)


def _bytes(array: Array, rows: int) -> Array:
    return np.ascontiguousarray(array).reshape(rows, -1).view(np.uint8)
