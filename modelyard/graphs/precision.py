"""Decides how each weight is stored, and gives the rotation that quantised products put their inputs through."""

import enum
import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from modelyard.config import Precision
from modelyard.graphs.graph import Array

Kernels = Literal["native", "portable"]


class Role(enum.Flag):
    """What an architecture knows about a part of itself. The builder draws the consequences."""

    PLAIN = 0
    SENSITIVE = enum.auto()
    """Rounding it costs much quality, so it keeps at least 8 bits."""
    COMPUTE_BOUND = enum.auto()
    """It sees many tokens at once, where a CPU is faster on whole rows of 8 bits than on blocks."""
    WIDE_RANGE = enum.auto()
    """Its results can pass 65,504, so they are computed in fp32 even in an fp16 graph."""
    UNQUANTISED = enum.auto()
    """Even 8 bits cost much quality, or it is too small for them to save anything, so its weights stay floats."""


class Target(NamedTuple):
    precision: Precision
    device: Literal["cpu", "cuda"]
    kernels: Kernels = "portable"

    def dtype(self, role: Role = Role.PLAIN) -> np.dtype[Any]:
        """The type of activations. CUDA's fused attention has no fp32 kernel, so quantised graphs use fp16 there."""
        if self.kernels == "native":
            return np.dtype(np.float32)
        half = self.precision == "fp16" or (self.device == "cuda" and self.precision != "fp32")
        return np.dtype(np.float16 if half and Role.WIDE_RANGE not in role else np.float32)

    @property
    def cache_dtype(self) -> np.dtype[Any]:
        """The type of cached keys and values. Beside quantised weights, 16 bits add no error that can be measured."""
        return np.dtype(np.float16) if self.kernels == "native" and self.bits(Role.PLAIN) else self.dtype()

    def bits(self, role: Role) -> int | None:
        """The size of a quantised weight, or None where weights stay floats."""
        if self.precision in ("fp32", "fp16") or Role.UNQUANTISED in role:
            return None
        return 8 if self.precision == "int8" or Role.SENSITIVE in role or self.by_rows(role) else 4

    def by_rows(self, role: Role) -> bool:
        """Whether quantised weights have a scale for each row, and not for each block."""
        return Role.COMPUTE_BOUND in role and self.device == "cpu"


@functools.cache
def hadamard(size: int) -> Array:
    """The rotation in which every input has an equal share of every output. `size` is a power of two."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = hadamard(size // 2) * np.float32(0.5**0.5)
    return np.block([[half, half], [half, -half]])
