"""Ratios that are measured round by round, and what may be concluded from them."""

import math
import statistics
from collections.abc import Iterable
from typing import Literal, NamedTuple

CONFIDENCE = 0.9
FEWEST_ROUNDS = 3  # for a conclusion


class Ratio(NamedTuple):
    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Ratio":
        """The spread is the sign test's interval for the median, which assumes nothing of the noise's shape.

        Up to seven rounds it is their whole range, and from eight to ten it leaves out one at each end.
        """
        ordered = sorted(values)
        count, left_out = len(ordered), 0
        while 2 * sum(math.comb(count, n) for n in range(left_out + 2)) / 2**count <= 1 - CONFIDENCE:
            left_out += 1
        return cls(statistics.median(ordered), ordered[left_out], ordered[-1 - left_out], count)

    def text(self, template: str = "{:.2f}x") -> str:
        low, high = (template[: template.index("}") + 1].format(end) for end in (self.low, self.high))
        return f"{template.format(self.median)} ({low}{' to ' if self.low < 0 else '–'}{high})"


class Comparison(NamedTuple):
    ratio: Ratio
    control: Ratio | None  # of two processes of one engine, in the same race
    rival: str

    def side_of(self, bound: float) -> Literal[-1, 0, 1]:
        """1 above `bound`, -1 below: the whole spread is there, and the median is beyond the control's noise."""
        if self.control is None or self.ratio.rounds < FEWEST_ROUNDS:
            return 0
        noise = max(self.control.high, 1 / self.control.low)
        if self.ratio.low >= bound and self.ratio.median > bound * noise:
            return 1
        if self.ratio.high <= bound and self.ratio.median < bound / noise:
            return -1
        return 0


class Difference(NamedTuple):
    """What one way adds to another's time, round by round. Without noise, the control's would be 0."""

    added: Ratio
    control: Ratio | None
    rival: str

    def side_of(self, bound: float) -> Literal[-1, 0, 1]:
        """As a `Comparison`'s."""
        if self.control is None or self.added.rounds < FEWEST_ROUNDS:
            return 0
        noise = max(self.control.high, -self.control.low)
        if self.added.low >= bound and self.added.median > bound + noise:
            return 1
        if self.added.high <= bound and self.added.median < bound - noise:
            return -1
        return 0
