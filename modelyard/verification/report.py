"""What was measured, and how much of it each precision may have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from modelyard.errors import ModelError, ModelyardError
from modelyard.generation.search import log_softmax
from modelyard.graphs.graph import Array


class Tolerance(NamedTuple):
    difference: float  # the largest, as a share of the reference's largest value (or of 1, if that is more)
    kl: float  # the mean over positions, in nats
    agreement: float  # the share of positions with the same likeliest token


# Each leaves a margin over the worst of the published models in docs/cli.md.
TOLERANCES = {
    "fp32": Tolerance(5e-5, 1e-7, 0.99),
    "fp16": Tolerance(0.03, 1e-3, 0.95),
    "int8": Tolerance(0.2, 0.1, 0.75),
    "int4": Tolerance(0.7, 0.8, 0.3),
}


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


@dataclass(frozen=True)
class Report:
    model: str
    precision: str
    device: str
    tolerance: Tolerance
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __str__(self) -> str:
        limits = f"a difference of {self.tolerance.difference:g} times the largest value"
        if any(check.kl is not None for check in self.checks):
            limits += f", KL {self.tolerance.kl:g}, top-1 agreement {self.tolerance.agreement:.0%}"
        heading = f"{self.model} in {self.precision} on {self.device}, against transformers in fp32"
        return "\n".join([heading, *map(str, self.checks), f"Tolerance: {limits}."])


class VerificationError(ModelyardError):
    """A pipeline's numbers are further from the reference's than its precision allows."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
