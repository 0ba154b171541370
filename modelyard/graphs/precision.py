"""Decides how each weight is stored, and does the rounding."""

import enum
from typing import Any, Literal, NamedTuple

import numpy as np

from modelyard.config import Precision
from modelyard.graphs.graph import Array

# Weights that share a scale. 8 bits can afford larger blocks, which run a fifth faster.
BLOCK_SIZES = {8: 64, 4: 32}


class Role(enum.Flag):
    """What an architecture knows about a part of itself. The builder draws the consequences."""

    PLAIN = 0
    SENSITIVE = enum.auto()
    """Rounding it costs much quality, so it keeps at least 8 bits."""
    COMPUTE_BOUND = enum.auto()
    """It sees many tokens at once, where a CPU is faster on floats than on quantised blocks."""
    WIDE_RANGE = enum.auto()
    """Its results can pass 65,504, so they are computed in fp32 even in an fp16 graph."""


class Target(NamedTuple):
    precision: Precision
    device: Literal["cpu", "cuda"]

    def dtype(self, role: Role = Role.PLAIN) -> np.dtype[Any]:
        """The type of activations. CUDA's fused attention has no fp32 kernel, so quantised graphs use fp16 there."""
        half = self.precision == "fp16" or (self.device == "cuda" and self.precision != "fp32")
        return np.dtype(np.float16 if half and Role.WIDE_RANGE not in role else np.float32)

    def bits(self, role: Role) -> int | None:
        """The size of a quantised weight, or None where weights stay floats."""
        if self.precision in ("fp32", "fp16") or (Role.COMPUTE_BOUND in role and self.device == "cpu"):
            return None
        return 8 if self.precision == "int8" or Role.SENSITIVE in role else 4


def quantize(weight: Array, bits: int) -> tuple[Array, Array]:
    """Round [out, in] weights into MatMulNBits' layout: [out, blocks, bytes], and a scale for each block."""
    rows = 1024  # at a time, so that the temporaries stay in the processor's cache
    parts = [_quantize_rows(weight[start : start + rows], bits) for start in range(0, len(weight), rows)]
    return np.concatenate([levels for levels, _ in parts]), np.concatenate([scales for _, scales in parts])


def _quantize_rows(weight: Array, bits: int) -> tuple[Array, Array]:
    padded = np.pad(weight.astype(np.float32), [(0, 0), (0, -weight.shape[1] % BLOCK_SIZES[bits])])
    blocks = padded.reshape(len(weight), -1, BLOCK_SIZES[bits])
    zero = 1 << (bits - 1)
    # There is one more level below zero than above it. A signed scale gives that level to the block's extreme value.
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2, keepdims=True), axis=2)
    scales = extremes / -zero
    blocks /= np.where(scales == 0, 1, scales)
    levels = (np.rint(blocks).clip(-zero, zero - 1) + zero).astype(np.uint8)
    if bits == 4:
        levels = levels[..., 0::2] | levels[..., 1::2] << 4
    return levels, scales[..., 0]
