"""Estimates from the weights alone how large each input of an MLP's second product is, so that int4 can allow for it.

A weight's rounding error is multiplied by its input, and in most models a few of these inputs dwarf the rest.
"""

import functools

import numpy as np

from modelyard.graphs.graph import Array, Value
from modelyard.graphs.native.packing import parts_of

ACTIVATIONS = {
    "Relu": 1,
    "com.microsoft:Gelu": 2,
    "com.microsoft:FastGelu": 3,
    "com.microsoft:QuickGelu": 4,
    "Sigmoid": 5,
}

_DWARFING = 5  # times the median


class InputSizes:
    def __init__(self) -> None:
        self._gains: dict[Value, Array] = {}
        self._outputs: dict[Value | None, Array] = {}

    def note_norm(self, result: Value, gain: Array) -> None:
        self._gains[result] = np.square(gain.astype(np.float32))

    def note_product(self, result: Value, x: Value, weight: Array) -> None:
        if x in self._gains:
            squares = [np.square(part.astype(np.float32)) @ self._gains[x] for _, part in parts_of(weight)]
            self._outputs[result] = np.sqrt(np.concatenate(squares))

    def of(self, value: Value | None) -> Array | None:
        """Relative to the median. None unless the value comes from a norm, through products, activations and gates."""
        node = value and value.producer
        if node and (node.op in ACTIVATIONS or node.op == "Mul"):
            factors = [known for known in map(self.of, node.inputs) if known is not None]
            sizes = functools.reduce(np.multiply, factors) if len(factors) == len(node.inputs) else None
        else:
            sizes = self._outputs.get(value)
        return sizes / np.median(sizes) if sizes is not None and 0 < np.median(sizes) < np.inf else None


def has_outliers(sizes: Array) -> bool:
    """Whether 4 bits would be too few."""
    return bool(sizes.max() > _DWARFING)


def balancing_shift(sizes: Array, weight: Array) -> Array:
    """What to multiply each input's weights by, and divide the input by, for the least error in the product."""
    lengths = np.sqrt(sum(np.square(part.astype(np.float32)).sum(axis=0) for _, part in parts_of(weight)))
    shift: Array = np.sqrt(sizes * np.mean(lengths) / np.maximum(lengths, 1e-30)).clip(1 / 4, 16).astype(np.float32)
    return shift
