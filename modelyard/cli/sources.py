"""From arguments that name files, folders or stdin to the inputs of a pipeline, and which file each result goes to."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from modelyard.cli.console import note, printable
from modelyard.cli.formats import Format
from modelyard.errors import StorageError, os_errors_as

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


def format_named_by(output: Path | None) -> Format | None:
    """The format whose suffix `output` has, which makes it one file and not a folder."""
    if output is None or os.path.isdir(output):
        return None
    if output.suffix.lower() == ".jsonl":
        raise _refusal("a JSONL file goes with --input FILE. For these inputs, use --json and redirect stdout.")
    return Format.of_suffix(output)


def plan_targets(sources: Sequence[Source], output: Path, form: Format) -> dict[Source, Path]:
    """Refuses a plan in which a result would take the place of another, or of an input."""
    if named := format_named_by(output):
        if named is not form:
            raise _refusal(f"the format is {form}, so the file should end in {form.suffix}.")
        if len(sources) > 1:
            raise _refusal(f"there are {len(sources):,} inputs, so name a folder.")
        targets = dict.fromkeys(sources, output)
    else:
        targets = {source: output / f"{stem}{form.suffix}" for source, stem in _stems(sources)}

    uses = {_key(source.path): f"the input {source.name}" for source in sources if source.path}
    for source, target in targets.items():
        use = f"the result of {source.name}"
        if (earlier := uses.setdefault(_key(target), use)) is not use:
            raise _refusal(f"{target} would be both {earlier} and {use}. Rename one, or run them apart.")
    for folder in {target.parent for target in targets.values()}:
        with os_errors_as(StorageError, f"Cannot write {folder}"):  # now, and not after the first hour of work
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
    return targets


def _stems(sources: Sequence[Source]) -> Iterator[tuple[Source, Path]]:
    """A name loses its suffix, unless that is all that tells it from another."""
    bare = {source: source.relative.parent / source.relative.stem for source in sources}
    counts = Counter(str(stem).casefold() for stem in bare.values())
    return ((source, stem if counts[str(stem).casefold()] == 1 else source.relative) for source, stem in bare.items())


def _key(path: Path) -> str:
    return os.path.realpath(path).casefold()  # many disks ignore case


def _refusal(message: str) -> typer.BadParameter:
    return typer.BadParameter(printable(message), param_hint="--output")
