"""Which file each input's result goes to."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

from modelyard.cli.formats import Format
from modelyard.cli.sources import Source
from modelyard.errors import StorageError, os_errors_as


def format_named_by(output: Path | None) -> Format | None:
    """The format whose suffix `output` has, which makes it one file and not a folder."""
    if output is None or os.path.isdir(output):
        return None
    if output.suffix.lower() == ".jsonl":
        raise _refusal("a JSONL file goes with --input FILE. For these inputs, use --json and redirect stdout.")
    return next((each for each in Format if each.suffix == output.suffix.lower()), None)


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
    return typer.BadParameter(message, param_hint="--output")
