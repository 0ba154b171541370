"""Tables of figures and of targets, as Markdown."""

import operator
import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.harness import Bench

Relation = Literal["at least", "above", "at most", "below"]
RELATIONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


@dataclass
class Table:
    caption: str
    columns: Mapping[str, str]  # heading to format specification
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    corner: str = "Engine"

    def put(self, row: str, column: str, value: float | str) -> None:
        self.rows.setdefault(row, {})[column] = value

    def markdown(self) -> str:
        lines = [[self.corner, *self.columns], ["---", *["---:"] * len(self.columns)]]
        for name, row in self.rows.items():
            cells = (format(row[column], spec) if column in row else "" for column, spec in self.columns.items())
            lines.append([name, *cells])
        return "\n".join([self.caption, "", *(f"| {' | '.join(line)} |" for line in lines)])

    def ratio(self, column: str, row: str, *others: str) -> float | None:
        """The figure of `row` over the largest of the others', or None if any of them was not measured."""
        figures = [self.get(name, column) for name in (row, *others)]
        return None if None in figures or not others else figures[0] / max(figures[1:])

    def get(self, row: str, column: str) -> Any:
        return self.rows.get(row, {}).get(column)


@dataclass(frozen=True)
class Target:
    measure: str
    value: float | None  # None when an engine that it needs was left out
    relation: Relation
    bound: float
    template: str = "{:.2f}x"


def verdicts(targets: Iterable[Target]) -> Table:
    table = Table("Targets.", {"Target": "", "Measured": "", "Result": ""}, corner="Measure")
    for target in targets:
        if target.value is not None:
            table.rows[target.measure] = {
                "Target": f"{target.relation} {target.template.format(target.bound)}",
                "Measured": target.template.format(target.value),
                "Result": "met" if RELATIONS[target.relation](target.value, target.bound) else "**missed**",
            }
    return table


def conditions(bench: Bench) -> str:
    processor = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = ", ".join(f"{name} {version}" for name, version in sorted(bench.versions.items()))
    return (
        f"{processor[1] if processor else platform.machine()}; threads: {bench.threads}; "
        f"interleaved rounds: {bench.rounds}, median shown. Python {platform.python_version()}, {versions}."
    )


def block(suite: str) -> re.Pattern[str]:
    """Matches the part of a page that lies between a suite's two markers."""
    return re.compile(rf"(?<=<!-- {suite} -->\n).*?(?=<!-- /{suite} -->)", re.DOTALL)
