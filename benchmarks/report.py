"""Tables of figures and of targets, as Markdown."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.races import Race
from benchmarks.ratios import Comparison, Difference

Relation = Literal["at least", "at most", "below"]
RELATIONS = {"at least": operator.ge, "at most": operator.le, "below": operator.lt}
MET, MISSED, NOISE = "met", "**missed**", "within noise"
FEWER_ROUNDS, NO_WIN = "†", "‡"


@dataclass
class Table:
    caption: str
    columns: Mapping[str, str]  # heading to format specification
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    corner: str = "Engine"

    def put(self, row: str, column: str, value: float | str) -> None:
        self.rows.setdefault(row, {})[column] = value

    def put_speeds(self, column: str, race: Race, work: float | Sequence[float]) -> None:
        for name in race.replies:
            speed = race.speed(name, work)
            self.put(name, column, speed if race.finished(name) else f"{FEWER_ROUNDS}{speed:{self.columns[column]}}")

    def get(self, row: str, column: str) -> Any:
        return self.rows.get(row, {}).get(column)

    def ratio(self, column: str, row: str, other: str) -> float | None:
        """None if either was not measured."""
        figures = self.get(row, column), self.get(other, column)
        return None if None in figures else figures[0] / figures[1]

    def difference(self, column: str, row: str, other: str) -> float | None:
        figures = self.get(row, column), self.get(other, column)
        return None if None in figures else figures[0] - figures[1]

    def markdown(self) -> str:
        columns = [column for column in self.columns if any(column in row for row in self.rows.values())]
        lines = [[self.corner, *columns], ["---", *["---:"] * len(columns)]]
        lines += [[name, *(self._cell(row.get(each, ""), each) for each in columns)] for name, row in self.rows.items()]
        return "\n".join([self.caption, "", *(f"| {' | '.join(line)} |" for line in lines)]).lstrip()

    def _cell(self, value: float | str, column: str) -> str:
        return value if isinstance(value, str) else format(value, self.columns[column])


@dataclass(frozen=True)
class Report:
    tables: list[Table]
    headlines: list[Table] = field(default_factory=list)  # for the README, where those with like columns are joined


@dataclass(frozen=True)
class Target:
    measure: str
    value: Comparison | Difference | float | None  # None when an engine that it needs was left out
    relation: Relation
    bound: float
    template: str = "{:.2f}x"

    @property
    def verdict(self) -> str:
        if not isinstance(self.value, Comparison | Difference):
            return MET if RELATIONS[self.relation](self.value, self.bound) else MISSED
        side = self.value.side_of(self.bound)
        return {1: MET, 0: NOISE, -1: MISSED}[side if self.relation == "at least" else -side]

    def cells(self) -> dict[str, str]:
        cells = {"Target": f"{self.relation} {self.template.format(self.bound)}", "Result": self.verdict}
        if not isinstance(self.value, Comparison | Difference):
            return cells | {"Measured": self.template.format(self.value)}
        ratio, control, rival = self.value
        noise = control and (control.text(self.template) if isinstance(self.value, Difference) else control.text())
        return cells | {"Over": rival, "Measured": ratio.text(self.template), "Control": noise or ""}


def verdicts(targets: Iterable[Target]) -> Table:
    rows = {target.measure: target.cells() for target in targets if target.value is not None}
    return Table("", dict.fromkeys(("Over", "Measured", "Control", "Target", "Result"), ""), rows, "Measure")


def lead(comparison: Comparison) -> str:
    """The ratio, marked unless it shows one side to be faster."""
    return comparison.ratio.text() + ("" if comparison.side_of(1) else NO_WIN)


def leads(comparisons: Mapping[str, Comparison | None]) -> Table:
    rows = {job: {"Over": each.rival, "Speed": lead(each)} for job, each in comparisons.items() if each}
    return Table("", {"Over": "", "Speed": ""}, rows, "Job")
