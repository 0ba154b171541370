"""Reads inputs from arguments, stdin, and files of text, JSONL, CSV or TSV."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from modelyard.cli.columns import Wanted
from modelyard.cli.lines import Row, checked, not_blank, read_lines
from modelyard.cli.tables import FIRST_ROW, Table, find_header
from modelyard.errors import InputError

_TEXT = ("", ".txt")
_JSON = (".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t;,"}


def argument_rows(arguments: Iterable[str]) -> Iterator[Row]:
    return (checked(number, text) for number, text in enumerate(arguments, 1))


def stdin_rows() -> Iterator[Row]:
    return not_blank(read_lines(sys.stdin.fileno()))


def with_parts(row: Row, fields: Sequence[str]) -> Row:
    """A JSON object that has all of `fields` becomes a mapping. Any other text stays text."""
    try:
        value = from_json(row.value) if fields and not row.error else None
    except ValueError:
        return row
    return row._replace(value=value) if isinstance(value, dict) and value.keys() >= set(fields) else row


@dataclass(frozen=True)
class InputFile:
    """A file's rows, read as its suffix says, afresh each time that it is iterated.

    A row that cannot be read carries its error. A fault of the file as a whole raises InputError.
    """

    path: Path
    wanted: Wanted
    header: int = FIRST_ROW

    def __post_init__(self) -> None:
        if self._suffix not in (*_TEXT, *_JSON, *_DELIMITERS):
            suffixes = ", ".join(filter(None, (*_TEXT, *_JSON, *_DELIMITERS)))
            raise InputError(
                f"Cannot tell how to read {self.path} as a list of inputs. Convert it or rename it to one of: "
                f"{suffixes}. If it is itself the input, leave out --input."
            )

    def __iter__(self) -> Iterator[Row]:
        with self._lines() as lines:
            if self._suffix in _DELIMITERS:
                yield from self._table(lines)
            elif self.header != FIRST_ROW:
                raise InputError("Only a .csv or .tsv file has a header. Leave out --header.")
            elif self._suffix in _JSON:
                yield from (_json_row(line, self.wanted) for line in not_blank(lines))
            elif self.wanted.column is None:
                yield from not_blank(lines)
            else:
                raise InputError(
                    "A text file has no columns. Leave out --column, or name the file .csv, .tsv or .jsonl."
                )

    def find_header(self) -> int:
        if self._suffix not in _DELIMITERS:
            return FIRST_ROW
        with self._lines() as lines:
            return find_header(lines, _DELIMITERS[self._suffix], self.wanted)

    def describe(self) -> str | None:
        """Which line and column are taken, where there is a choice."""
        if self._suffix not in _DELIMITERS:
            return None
        with self._lines() as lines:
            return f"{self.path}: reading {self._table(lines).description}"

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower()

    def _table(self, lines: Iterator[Row]) -> Table:
        return Table(lines, _DELIMITERS[self._suffix], self.wanted, self.header)

    @contextmanager
    def _lines(self) -> Iterator[Iterator[Row]]:
        try:
            yield read_lines(self.path)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None


def _json_row(line: Row, wanted: Wanted) -> Row:
    try:
        return line if line.error else Row(line.line, _json_input(line.value, wanted))
    except InputError as error:
        return line._replace(error=str(error))


def _json_input(text: str, wanted: Wanted) -> Any:
    if text.strip() in ("[", "{"):
        raise InputError("Invalid JSON: the value goes on over several lines. JSONL has one whole value on each line.")
    try:
        value = from_json(text)
    except ValueError as error:
        raise InputError(f"Invalid JSON: {str(error).replace('line 1 ', '')}.") from None
    if isinstance(value, dict) and (parts := wanted.parts(list(value))):
        return {field: value[name] for field, name in parts.items()}
    if isinstance(value, dict):
        name = wanted.choose(list(value))
        value = value if name is None else value[name]
    elif wanted.column is not None:
        raise InputError(f"The line is not a JSON object, so it has no field {wanted.column!r}.")
    if not isinstance(value, str | list | dict):
        raise InputError("An input is a JSON string, list or object, not a number, a boolean or null.")
    return value
