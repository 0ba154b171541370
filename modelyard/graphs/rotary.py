"""Rotary position embeddings."""

from dataclasses import dataclass

import numpy as np

from modelyard.graphs.graph import Array


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotates feature i of a head together with feature i + head size / 2, by position * `frequencies[i]`."""

    frequencies: Array
    positions: int

    @staticmethod
    def base_frequencies(theta: float, head_size: int) -> Array:
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        frequencies: Array = 1 / np.power(theta, exponents, dtype=np.float64).astype(np.float32)
        return frequencies

    def tables(self) -> tuple[Array, Array]:
        """Cosines and sines, [positions, head size / 2]. The angles are rounded to fp32, as transformers' are."""
        angles = np.outer(np.arange(self.positions, dtype=np.float32), self.frequencies.astype(np.float32))
        return np.cos(angles), np.sin(angles)
