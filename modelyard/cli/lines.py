"""The lines of a text file, as rows. A line that cannot be read carries its error."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

MAX_LINE = 4_000_000  # characters
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # what UTF-16 and undecodable bytes look like after surrogateescape


class Row(NamedTuple):
    line: int  # where it starts, counting from 1
    value: Any
    error: str | None = None


def read_lines(source: Path | int) -> Iterator[Row]:
    """`source` is a path, or a file descriptor that stays open."""
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=isinstance(source, Path)) as file:
        for number in count(1):
            text = file.readline(MAX_LINE + 1)
            if not text:
                return
            if len(text) <= MAX_LINE or text.endswith("\n"):
                yield checked(number, text.removesuffix("\n"))
                continue
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE)
            yield Row(number, "", f"The line is longer than {MAX_LINE:,} characters.")


def checked(number: int, text: str) -> Row:
    if _NOT_TEXT.search(text):
        shown = _NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", text)
        return Row(number, shown, "The text is not UTF-8, or holds a NUL byte. Save it as plain UTF-8.")
    return Row(number, text)


def not_blank(lines: Iterator[Row]) -> Iterator[Row]:
    return (line for line in lines if line.error or line.value.strip())
