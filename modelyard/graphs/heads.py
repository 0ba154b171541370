"""How an attention layer is described, whichever operators run it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from modelyard.graphs.graph import Array, Value


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary embedding: feature i of a head turns with feature i + head size / 2, by position * `frequencies[i]`."""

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


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer. `scale` multiplies the scores, and defaults to 1 / sqrt(`size`)."""

    count: int
    size: int
    kv_count: int | None = None
    scale: float | None = None

    @property
    def kv(self) -> int:
        return self.kv_count or self.count

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, keys and values."""
        return self.count * self.size, self.kv * self.size, self.kv * self.size

    @property
    def score_scale(self) -> float:
        return float(self.size**-0.5 if self.scale is None else self.scale)


class Scoring(NamedTuple):
    """What self-attention does to its scores. `Builder.attention` says what each part means."""

    bias: Value | None
    rotary: Rotary | None
    window: int | None
    soft_cap: float | None
