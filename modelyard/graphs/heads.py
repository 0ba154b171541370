"""How an attention layer is described, whichever operators run it."""

from dataclasses import dataclass
from typing import NamedTuple

from modelyard.graphs.graph import Value
from modelyard.graphs.rotary import Rotary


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
