"""Reads inputs from lines of text, JSONL, CSV and TSV. A row that cannot be read carries its error."""

import contextlib
import csv
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice, tee
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic_core import from_json

from modelyard.errors import InputError, suggest

MAX_LINE = 4_000_000  # characters
OBVIOUS_COLUMNS = ("text", "prompt", "input", "messages")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # what UTF-16 and undecodable bytes look like after surrogateescape


class Row(NamedTuple):
    line: int  # where it starts, counting from 1
    value: Any
    error: str | None = None


def argument_rows(arguments: Iterable[str]) -> Iterator[Row]:
    return (_checked(number, text) for number, text in enumerate(arguments, 1))


def stdin_rows() -> Iterator[Row]:
    with _open_text(sys.stdin.fileno()) as file:
        yield from _text_rows(_lines(file), None)


def with_parts(row: Row, fields: Sequence[str]) -> Row:
    """A JSON object that has all of `fields` becomes a mapping. Any other text stays text."""
    try:
        value = from_json(row.value) if fields and not row.error else None
    except ValueError:
        return row
    return row._replace(value=value) if isinstance(value, dict) and value.keys() >= set(fields) else row


def file_rows(path: Path, column: str | None, fields: Sequence[str] = ()) -> Iterator[Row]:
    """The rows of a file, read as its suffix says. A fault of the file as a whole raises InputError.

    Unless a `column` is named, a row that has all of `fields` gives them together, as a mapping.
    """
    read = _READERS.get(path.suffix.lower())
    if read is None:
        suffixes = ", ".join(filter(None, _READERS))
        raise InputError(
            f"Cannot tell how to read {path} as a list of inputs. Convert it or rename it to one of: {suffixes}. "
            "If it is itself the input, leave out --input."
        )
    try:
        with _open_text(path) as file:
            yield from read(_lines(file), column, fields if column is None else ())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _open_text(file: Path | int) -> TextIO:
    return open(file, encoding="utf-8-sig", errors="surrogateescape", closefd=isinstance(file, Path))


def _lines(file: TextIO) -> Iterator[Row]:
    for number in count(1):
        text = file.readline(MAX_LINE + 1)
        if not text:
            return
        if len(text) <= MAX_LINE or text.endswith("\n"):
            yield _checked(number, text.removesuffix("\n"))
            continue
        while text and not text.endswith("\n"):
            text = file.readline(MAX_LINE)
        yield Row(number, "", f"The line is longer than {MAX_LINE:,} characters.")


def _checked(number: int, text: str) -> Row:
    if _NOT_TEXT.search(text):
        shown = _NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", text)
        return Row(number, shown, "The text is not UTF-8, or holds a NUL byte. Save it as plain UTF-8.")
    return Row(number, text)


def _is_blank(line: Row) -> bool:
    return not line.error and not line.value.strip()


def _text_rows(lines: Iterator[Row], column: str | None, fields: Sequence[str] = ()) -> Iterator[Row]:
    if column is not None:
        raise InputError("A text file has no columns. Leave out --column, or name the file .csv, .tsv or .jsonl.")
    return (line for line in lines if not _is_blank(line))


def _json_rows(lines: Iterator[Row], column: str | None, fields: Sequence[str]) -> Iterator[Row]:
    for line in _text_rows(lines, None):
        try:
            yield line if line.error else Row(line.line, _json_input(line.value, column, fields))
        except InputError as error:
            yield line._replace(error=str(error))


def _json_input(text: str, column: str | None, fields: Sequence[str]) -> Any:
    try:
        value = from_json(text)
    except ValueError as error:
        raise InputError(f"Invalid JSON: {str(error).replace('line 1 ', '')}.") from None
    if isinstance(value, dict) and (parts := _parts(list(value), fields)):
        return {field: value[name] for field, name in parts.items()}
    if isinstance(value, dict):
        name = _choose_column(list(value), column)
        value = value if name is None else value[name]
    elif column is not None:
        raise InputError(f"The line is not a JSON object, so it has no field {column!r}.")
    if not isinstance(value, str | list | dict):
        raise InputError("An input is a JSON string, list or object, not a number, a boolean or null.")
    return value


def _parts(names: Sequence[str], fields: Sequence[str]) -> dict[str, str]:
    """The name that stands for each field, if there is one for every field."""
    found = {name.lower(): name for name in names}
    return {field: found[field] for field in fields} if found.keys() >= set(fields) else {}


def _choose_column(names: Sequence[str], column: str | None) -> str | None:
    """The name that was asked for, or else the obvious one if there is one."""
    if column is not None and column not in names:
        raise InputError(f"There is no column {column!r}. {suggest(column, names)}")
    found = [name for name in names if (name.lower() in OBVIOUS_COLUMNS if column is None else name == column)]
    if len(found) > 1:
        remedy = "Choose one with --column" if len(set(found)) > 1 else "Rename one"
        raise InputError(f"The input could be the column {' or '.join(map(repr, found))}. {remedy}.")
    return found[0] if found else None


def _table_rows(lines: Iterator[Row], column: str | None, fields: Sequence[str], *, delimiters: str) -> Iterator[Row]:
    """The header picks one of `delimiters`, since many locales' spreadsheets save "CSV" with semicolons."""
    if first := next(_text_rows(lines, None), None):
        records = _records(chain([first], lines), max(delimiters, key=first.value.count))
        yield from _column_rows((row for row in records if row.error or any(map(str.strip, row.value))), column, fields)


def _column_rows(records: Iterator[Row], column: str | None, fields: Sequence[str]) -> Iterator[Row]:
    header = next(records, None)
    if header is None:
        return
    if header.error:
        raise InputError(f"Cannot read the header on line {header.line}. {header.error}")
    names = [name.strip() for name in header.value]
    parts = _parts(names, fields)
    name = None if parts else _choose_column(names, column)
    if name is None and len(names) > 1 and not parts:
        listed = ", ".join(map(repr, names))
        other = f", or name the columns {' and '.join(fields)}" if fields else ""
        raise InputError(f"Choose a column with --column{other}. The header, on line {header.line}, has {listed}.")
    places = [names.index(each) for each in parts.values()] or [0 if name is None else names.index(name)]

    for record in records:
        cells = record.value
        if record.error:
            yield record
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = f"The row has {len(cells)} cells, and the header on line {header.line} has {len(names)}."
            yield record._replace(error=f"{problem} Quote cells that hold the separator, and put the header first.")
        elif empty := [place for place in places if place >= len(cells) or not cells[place].strip()]:
            yield record._replace(error=f"The column {names[empty[0]]!r} is empty.")
        else:
            values = [cells[place] for place in places]
            yield Row(record.line, dict(zip(parts, map(_listed, values), strict=True)) if parts else values[0])


def _listed(cell: str) -> Any:
    """A part may be several texts, written as a JSON list."""
    with contextlib.suppress(ValueError):
        if isinstance(texts := from_json(cell), list) and texts and all(isinstance(text, str) for text in texts):
            return texts
    return cell


def _records(lines: Iterator[Row], delimiter: str) -> Iterator[Row]:
    """Each record, as a list of cells. A quote that is never closed costs only the line that it is on."""
    csv.field_size_limit(MAX_LINE)
    first = next(lines, None)
    while first:
        record, taken = _record(chain([first], lines), delimiter)
        yield record
        if isinstance(record.value, list) or len(taken) == 1:
            first = next(lines, None)
        else:  # a quote that one of the lines between leaves open would break at the same place
            yield from (_record([line], delimiter)[0] for line in taken[1:-1])
            first = taken[-1]


def _record(lines: Iterable[Row], delimiter: str) -> tuple[Row, list[Row]]:
    """The first record, and the lines that were read for it. With broken quoting, its value is its first line."""
    lines, again = tee(lines)
    reader = csv.reader((f"{line.value}\n" for line in lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        cells, problem = next(reader), None
    except csv.Error as error:
        cells, problem = None, f"Broken quoting ({error}). Quote the cell, and double the quotes inside it."
    taken = list(islice(again, reader.line_num))
    problem = problem or next((line.error for line in taken if line.error), None)
    return Row(taken[0].line, taken[0].value if cells is None else cells, problem), taken


_READERS: dict[str, Callable[[Iterator[Row], str | None, Sequence[str]], Iterator[Row]]] = {
    "": _text_rows,
    ".txt": _text_rows,
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".csv": partial(_table_rows, delimiters=",;\t"),
    ".tsv": partial(_table_rows, delimiters="\t;,"),
}
