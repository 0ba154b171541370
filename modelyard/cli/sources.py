"""From arguments that name files, folders or stdin, to the inputs of a pipeline that reads files."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import typer

from modelyard.cli.console import note

STDIN = "-"


class Source(NamedTuple):
    path: Path | None  # None for stdin
    relative: Path  # its place under the folder that was given, or else its name
    error: str | None = None

    @property
    def name(self) -> str:
        return "stdin" if self.path is None else os.fsencode(self.path).decode(errors="replace")


def find_sources(arguments: Iterable[str], suffixes: Collection[str]) -> list[Source]:
    """Each one once, in the order given. With no arguments, stdin is the one."""
    if not arguments and sys.stdin.isatty():
        raise typer.BadParameter("name the files or folders to read, or pipe a file to stdin.")
    found: dict[str | None, Source] = {}
    for argument in arguments or [STDIN]:
        for source in _expand(argument, suffixes):
            found.setdefault(os.path.abspath(source.path) if source.path else None, source)  # noqa: PTH100
    return list(found.values())


def _expand(argument: str, suffixes: Collection[str]) -> list[Source]:
    if argument == STDIN:
        return [Source(None, Path("stdin"))]
    path = Path(argument)
    if not os.path.isdir(argument):
        return [Source(path, Path(path.name), None if argument else "The name is empty.")]
    files = list(_walk(path))
    wanted = [file for file in files if file.error or file.relative.suffix.lower() in suffixes]
    if not wanted:
        return [Source(path, Path(), f"The folder has no file that ends in {', '.join(sorted(suffixes))}.")]
    if others := sorted({file.relative.suffix or "no suffix" for file in set(files) - set(wanted)}):
        note(f"{path}: passing over {len(files) - len(wanted):,} file(s) of other kinds ({', '.join(others)}).")
    return wanted


def _walk(root: Path) -> Iterator[Source]:
    """Every file that is not hidden. macOS leaves hidden ones beside real files, with the same suffix."""
    failures: list[OSError] = []
    for folder, folders, names in os.walk(root, onerror=failures.append):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (Source(path, path.relative_to(root)) for path in paths)
    yield from (Source(Path(error.filename), Path(), f"Cannot list it: {error.strerror}.") for error in failures)
