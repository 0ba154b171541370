"""The rotation that quantised products put their inputs through."""

import functools

import numpy as np

from modelyard.graphs.graph import Array


@functools.cache
def hadamard(size: int) -> Array:
    """The rotation in which every input has an equal share of every output. `size` is a power of two."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = hadamard(size // 2) * np.float32(0.5**0.5)
    return np.block([[half, half], [half, -half]])
