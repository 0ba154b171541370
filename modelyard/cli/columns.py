"""Which of a table's columns, or of a JSON object's fields, hold the input."""

from collections.abc import Sequence
from typing import NamedTuple

from modelyard.errors import InputError, suggest

OBVIOUS_COLUMNS = ("text", "prompt", "input", "messages")


class Wanted(NamedTuple):
    column: str | None = None  # the one that the user named
    fields: Sequence[str] = ()  # the parts of the task's input

    def parts(self, names: Sequence[str]) -> dict[str, str]:
        """The name that stands for each field, if there is one for every field and the user named no column."""
        found = {name.lower(): name for name in names}
        if self.column is None and found.keys() >= set(self.fields):
            return {field: found[field] for field in self.fields}
        return {}

    def choose(self, names: Sequence[str]) -> str | None:
        """The name that was asked for, or else the obvious one if there is one."""
        found = self._matches(names)
        if self.column is not None and not found:
            raise InputError(f"There is no column {self.column!r}. {suggest(self.column, names)}")
        if len(found) > 1:
            remedy = "Choose one with --column" if len(set(found)) > 1 else "Rename one"
            raise InputError(f"The input could be the column {' or '.join(map(repr, found))}. {remedy}.")
        return found[0] if found else None

    def is_among(self, names: Sequence[str]) -> bool:
        return bool(self.parts(names) or self._matches(names))

    def _matches(self, names: Sequence[str]) -> list[str]:
        if self.column is None:
            return [name for name in names if name.lower() in OBVIOUS_COLUMNS]
        return [name for name in names if name == self.column]
