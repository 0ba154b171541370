"""One comparison of `verify`, and how far it may be off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from modelyard.errors import ModelError
from modelyard.generation.search import log_softmax
from modelyard.graphs.graph import Array


class Tolerance(NamedTuple):
    difference: float  # the largest, as a share of the reference's largest value (or of 1, if that is more)
    kl: float  # the mean over positions, in nats
    agreement: float  # the share of positions with the same likeliest token


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    difference: float | None = None
    kl: float | None = None
    agreement: float | None = None
    problem: str = ""
    """Why there are no figures."""

    @classmethod
    def compare(
        cls, name: str, ours: Sequence[Array], theirs: Sequence[Array], tolerance: Tolerance, *, logits: bool = False
    ) -> Self:
        """Each limit is written so that NaN fails it."""
        if [array.shape for array in ours] != [array.shape for array in theirs]:
            return cls(name, passed=False, problem="The shapes differ.")
        found, expected = np.concatenate(ours), np.concatenate(theirs)
        difference = float(np.abs(found - expected).max())
        close = difference <= tolerance.difference * max(1.0, float(np.abs(expected).max()))
        if not logits:
            return cls(name, close, difference)
        log_p, log_q = log_softmax(expected.astype(np.float64)), log_softmax(found.astype(np.float64))
        kl = float((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean())
        agreement = float((found.argmax(axis=1) == expected.argmax(axis=1)).mean())
        agrees = agreement + 1 / len(found) >= tolerance.agreement  # one position may be a tie, however few there are
        return cls(name, close and kl <= tolerance.kl and agrees, difference, kl, agreement)

    @classmethod
    def measure(
        cls,
        name: str,
        ours: Callable[[], Sequence[Array]],
        theirs: Sequence[Array],
        tolerance: Tolerance,
        *,
        logits: bool = False,
    ) -> Self:
        try:
            return cls.compare(name, ours(), theirs, tolerance, logits=logits)
        except ModelError as error:  # a graph that fails, or gives NaN, is a finding
            return cls(name, passed=False, problem=str(error))

    @classmethod
    def equal(cls, name: str, ours: Callable[[], object], theirs: object) -> Self:
        try:
            found = ours()
        except ModelError as error:
            return cls(name, passed=False, problem=str(error))
        return cls(name, found == theirs, problem="" if found == theirs else f"{found!s:.100} against {theirs!s:.100}")

    def __str__(self) -> str:
        figures = [
            template.format(value)
            for template, value in [
                ("largest difference {:.2e}", self.difference),
                ("KL {:.2e}", self.kl),
                ("top-1 agreement {:.1%}", self.agreement),
            ]
            if value is not None
        ]
        return f"{'ok' if self.passed else 'FAILED':<7}{self.name:<22}{self.problem or ', '.join(figures)}".rstrip()
