"""What was measured, and how much of it each precision may have."""

from dataclasses import dataclass

from modelyard.errors import ModelyardError
from modelyard.pipelines.checks import Check, Tolerance

# Each leaves a margin over the worst of the published models in docs/export.md.
TOLERANCES = {
    "fp32": Tolerance(5e-5, 1e-7, 0.99),
    "fp16": Tolerance(0.03, 1e-3, 0.95),
    "int8": Tolerance(0.2, 0.1, 0.75),
    "int4": Tolerance(0.7, 0.8, 0.3),
}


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
