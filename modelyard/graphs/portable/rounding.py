"""Rounds [out, in] weights to integers."""

import functools
from collections.abc import Callable

import numpy as np

from modelyard.graphs.graph import Array

# Weights that share a scale. 8 bits can afford larger blocks, which run a fifth faster.
BLOCK_SIZES = {8: 64, 4: 32}


def round_blocks(weight: Array, bits: int) -> tuple[Array, Array]:
    """In MatMulNBits' layout: [out, blocks, bytes], and a scale for each block."""
    return _in_parts(functools.partial(_round_blocks, bits=bits), weight)


def round_rows(weight: Array, rotation: Array) -> tuple[Array, Array]:
    """Signed bytes, and a scale for each row, after each run of neighbouring inputs has gone through `rotation`."""
    return _in_parts(functools.partial(_round_rows, rotation=rotation), weight)


def _in_parts(convert: Callable[[Array], tuple[Array, Array]], weight: Array) -> tuple[Array, Array]:
    rows = 1024  # at a time, so that the temporaries stay in the processor's cache
    parts = [convert(weight[start : start + rows].astype(np.float32)) for start in range(0, len(weight), rows)]
    return np.concatenate([levels for levels, _ in parts]), np.concatenate([scales for _, scales in parts])


def _round_blocks(weight: Array, bits: int) -> tuple[Array, Array]:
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


def _round_rows(weight: Array, rotation: Array) -> tuple[Array, Array]:
    rotated = (weight.reshape(-1, len(rotation)) @ rotation).reshape(weight.shape)
    scales = np.abs(rotated).max(axis=1, keepdims=True) / 127
    return np.rint(rotated / np.where(scales == 0, 1, scales)).astype(np.int8), scales[:, 0]
