"""Reads CSV and TSV, as the rows that a spreadsheet shows."""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any, NamedTuple

from pydantic_core import from_json

from modelyard.cli.columns import Wanted
from modelyard.cli.lines import MAX_LINE, Row, not_blank
from modelyard.errors import InputError

NO_HEADER, FIRST_ROW = 0, 1
MAX_TITLE_LINES = 20
_DECLARATION = re.compile(r'"?sep=([^" ])"?\s*', re.IGNORECASE)  # Excel's, for the delimiter
_OTHER_HEADER = "If that line is not the header, pass --header LINE, or --header 0 if there is none."


class Record(NamedTuple):
    """A row of cells, and the lines that were read for it. With broken quoting, its value is its first line."""

    row: Row
    lines: list[Row]


def find_header(lines: Iterator[Row], delimiters: str, wanted: Wanted) -> int:
    """The line that names the wanted column, if what is above it looks like titles. Otherwise the first row.

    Titles are comments, or have fewer cells than the header, or a blank line below them.
    """
    lines, delimiters = _after_declaration(lines, delimiters)
    widest = previous = 0
    for line in islice(not_blank(lines), MAX_TITLE_LINES + 1):
        row = _record([line], _delimiter(line, delimiters)).row
        if not (names := [line.value] if row.error else [cell.strip() for cell in row.value if cell.strip()]):
            continue
        if wanted.is_among(names):
            below_titles = previous and (len(names) > widest or line.line > previous + 1)
            return line.line if below_titles else FIRST_ROW
        widest, previous = widest if line.value.startswith("# ") else max(widest, len(names)), line.line
    return FIRST_ROW


class Table:
    """The header is the first row at or after line `header`. With `NO_HEADER`, the columns are named 1, 2 and so on."""

    def __init__(self, lines: Iterator[Row], delimiters: str, wanted: Wanted, header: int) -> None:
        lines, delimiters = _after_declaration(lines, delimiters)
        lines = (line for line in lines if line.line >= header)
        first = next(not_blank(lines), None)
        records = _records(chain([first], lines), _delimiter(first, delimiters)) if first else iter(())
        self._records = (each for each in records if each.row.error or any(map(str.strip, each.row.value)))
        if (top := next(self._records, None)) is None:
            raise InputError("It holds no inputs." if header <= FIRST_ROW else f"It has no row from line {header} on.")
        if top.row.error:
            raise InputError(f"Cannot read the first row, on line {top.row.line}. {top.row.error}")

        self._names = [name.strip() for name in top.row.value]
        self._heading = f"the header on line {top.row.line}"
        if header == NO_HEADER:
            self._names = [str(number) for number in range(1, len(self._names) + 1)]
            self._heading = "the first row"
            self._records = (each for each in chain([top], self._records))
        self._advice = f" {_OTHER_HEADER}" * (header != NO_HEADER)
        self._is_named = wanted.is_among(self._names)
        self._parts = wanted.parts(self._names)
        self._places = [self._names.index(name) for name in self._parts.values() or [self._column(wanted)]]

    def __iter__(self) -> Iterator[Row]:
        return map(self._input, self._records)

    @property
    def description(self) -> str:
        taken = " and ".join(repr(self._names[place]) for place in self._places)
        return f"the column {taken} of {self._heading}.{'' if self._is_named else self._advice}"

    def _column(self, wanted: Wanted) -> str:
        try:
            name = wanted.choose(self._names)
        except InputError as error:
            raise InputError(f"{error} The names are from {self._heading}.{self._advice}") from None
        if name is None and len(self._names) > 1:
            other = f", or name the columns {' and '.join(wanted.fields)}" if wanted.fields else ""
            listed = ", ".join(map(repr, self._names))
            raise InputError(f"Choose a column with --column{other}: {self._heading} has {listed}.{self._advice}")
        return self._names[0] if name is None else name

    def _input(self, record: Record) -> Row:
        row, names = record.row, self._names
        if row.error:
            return row
        if any(cell.strip() for cell in row.value[len(names) :]):
            if self._is_named and len(names) == 1 and '"' not in record.lines[0].value:
                return record.lines[0]  # with one column, the guess of the delimiter had nothing to go by
            problem = f"The row has {len(row.value)} cells, and {self._heading} has {len(names)}."
            return row._replace(error=f"{problem} Quote cells that hold the separator.{self._advice}")
        if empty := [place for place in self._places if place >= len(row.value) or not row.value[place].strip()]:
            return row._replace(error=f"The column {names[empty[0]]!r} is empty.")
        cells = [row.value[place] for place in self._places]
        return Row(row.line, dict(zip(self._parts, map(_listed, cells), strict=True)) if self._parts else cells[0])


def _after_declaration(lines: Iterator[Row], delimiters: str) -> tuple[Iterator[Row], str]:
    first = list(islice(not_blank(lines), 1))
    declared = _DECLARATION.fullmatch(first[0].value) if first else None
    return (lines, declared[1]) if declared else (chain(first, lines), delimiters)


def _delimiter(line: Row, delimiters: Sequence[str]) -> str:
    """Many locales' spreadsheets save "CSV" with semicolons."""
    return max(delimiters, key=line.value.count)


def _listed(cell: str) -> Any:
    """A part may be several texts, written as a JSON list."""
    with contextlib.suppress(ValueError):
        if isinstance(texts := from_json(cell), list) and texts and all(isinstance(text, str) for text in texts):
            return texts
    return cell


def _records(lines: Iterator[Row], delimiter: str) -> Iterator[Record]:
    """A quote that is never closed costs only the line that it is on."""
    first = next(lines, None)
    while first:
        yield (record := _record(chain([first], lines), delimiter))
        if isinstance(record.row.value, list) or len(record.lines) == 1:
            first = next(lines, None)
        else:  # a quote that one of the lines between leaves open would break at the same place
            yield from (_record([line], delimiter) for line in record.lines[1:-1])
            first = record.lines[-1]


def _record(lines: Iterable[Row], delimiter: str) -> Record:
    csv.field_size_limit(MAX_LINE)
    lines, again = tee(lines)
    texts = (f"{line.value}\n" for line in lines)
    reader = csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        cells, problem = next(reader), None
    except csv.Error as error:
        cells, problem = None, f"Broken quoting ({error}). Quote the cell, and double the quotes inside it."
    taken = list(islice(again, reader.line_num))
    problem = problem or next((line.error for line in taken if line.error), None)
    return Record(Row(taken[0].line, taken[0].value if cells is None else cells, problem), taken)
