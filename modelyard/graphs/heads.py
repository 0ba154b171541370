"""How attention and experts are described, whichever operators run them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from modelyard.graphs.graph import Array, Value


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary embedding: feature i of a head turns with feature i + `len(frequencies)`, by position * `frequencies[i]`.

    Features past those pairs stay as they are. `scale` multiplies the ones that turn. A sequence that is no longer than
    the positions of `while_short` uses that one instead, and is read again when it outgrows it.
    """

    frequencies: Array
    positions: int
    scale: float = 1
    while_short: "Rotary | None" = None

    @staticmethod
    def base_frequencies(theta: float, head_size: int) -> Array:
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        frequencies: Array = 1 / np.power(theta, exponents, dtype=np.float64).astype(np.float32)
        return frequencies

    def tables(self) -> tuple[Array, Array]:
        """Cosines and sines, [positions, pairs]. The angles are rounded to fp32, as transformers' are."""
        angles = np.outer(np.arange(self.positions, dtype=np.float32), self.frequencies.astype(np.float32))
        return np.cos(angles) * np.float32(self.scale), np.sin(angles) * np.float32(self.scale)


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


class DeltaHeads(NamedTuple):
    """The shape of a layer with the gated delta rule. Queries have the keys' shape."""

    key_count: int
    key_size: int
    value_count: int
    value_size: int

    @property
    def width(self) -> int:
        """Of its result."""
        return self.value_count * self.value_size


class Routing(NamedTuple):
    """Each token goes through the `chosen` best of `total` experts. If `normalised`, their shares add up to 1."""

    total: int
    chosen: int
    normalised: bool


class Experts(NamedTuple):
    """A layer's gated MLPs. Each of `matrices` reads, one expert at a time, the gates, the ups or the downs."""

    routing: Routing
    inner_width: int
    dtype: np.dtype[Any]
    matrices: Sequence[Callable[[], Iterator[Array]]]


class Scoring(NamedTuple):
    """What self-attention does to its scores. `Builder.attention` says what each part means."""

    bias: Value | None
    rotary: Rotary | None
    window: int | None
    soft_cap: float | None
