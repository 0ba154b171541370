"""Runs a pipeline whose inputs are files, and prints or writes each result."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from modelyard.cli.console import Status, emit, note, printable, progress, to_json
from modelyard.cli.formats import Format
from modelyard.cli.sources import Source, plan_targets
from modelyard.errors import InputError, ModelyardError, StorageError
from modelyard.files import staged_file
from modelyard.tasks import OutputKeys

if TYPE_CHECKING:
    from modelyard.pipelines import Pipeline

_POSITION, _DURATION = "position", "duration"  # in a stream's chunks, in seconds

Outcome = Mapping[str, Any] | ModelyardError


def print_results(pipe: "Pipeline", sources: Sequence[Source], form: Format, limits: Mapping[str, float]) -> Status:
    if form.is_subtitles and len(sources) > 1:
        raise typer.BadParameter(f"{len(sources):,} inputs need a {form.suffix} file each. Add --output FOLDER.")
    live = form is Format.TEXT and len(sources) == 1
    status = Status.OK
    for source, outcome in _outcomes(pipe, sources, form, live=live):
        if isinstance(outcome, ModelyardError):
            status = Status.INPUTS_FAILED
            if form is Format.JSON:
                emit(to_json({"input": source.name, "error": str(outcome)}))
        elif not live:
            label = f"{printable(source.name)}: " if form is Format.TEXT else ""
            emit(label + form.render(source.name, outcome, limits), end="")
    return status


def write_results(
    pipe: "Pipeline",
    sources: Sequence[Source],
    form: Format,
    limits: Mapping[str, float],
    output: Path,
    *,
    overwrite: bool,
) -> Status:
    targets = plan_targets([source for source in sources if not source.error], output, form)
    kept = {source for source, target in targets.items() if not overwrite and os.path.lexists(target)}
    written = failed = 0
    for source, outcome in _outcomes(pipe, [source for source in sources if source not in kept], form):
        if isinstance(outcome, ModelyardError):
            failed += 1
        elif not overwrite and os.path.lexists(targets[source]):  # it appeared in the meantime
            kept.add(source)
        else:
            with staged_file(targets[source]) as staging:  # so a file that exists is one that is done
                staging.write_bytes(form.render(source.name, outcome, limits).encode(errors="replace"))
            written += 1
    if kept:
        first = min(targets[source] for source in kept)
        note(f"Kept {len(kept):,} file(s) that existed, such as {first}. --overwrite replaces them.")
    note(f"{output}: {written:,} written, {failed:,} failed.")
    return Status.INPUTS_FAILED if failed else Status.OK


def _outcomes(
    pipe: "Pipeline", sources: Sequence[Source], form: Format, *, live: bool = False
) -> Iterator[tuple[Source, Outcome]]:
    """Each source with its result or its error, which is also reported. With `live`, text is printed as it comes."""
    alone = len(sources) == 1 and not sources[0].error
    options = pipe._subtitle_options() if form.is_subtitles else {}
    outcomes = [_streamed(pipe, sources[0], options, live)] if alone else _batched(pipe, sources, options)
    for source, outcome in zip(sources, outcomes, strict=True):
        if isinstance(outcome, ModelyardError):
            outcome.index = None
            note(f"Error in {source.name}: {outcome}")
        yield source, outcome


def _batched(pipe: "Pipeline", sources: Sequence[Source], options: Mapping[str, Any]) -> Iterator[Outcome]:
    outcomes = pipe((_input_of(source) for source in sources if not source.error), on_error="return", **options)
    with progress("files", len(sources)) as report:
        for done, source in enumerate(sources, 1):
            yield InputError(source.error) if source.error else next(outcomes)
            report(done, len(sources))


def _streamed(pipe: "Pipeline", source: Source, options: Mapping[str, Any], live: bool) -> Outcome:
    """A stream says how far into its one file it has come."""
    chunk: Mapping[str, Any] = {}
    printed = False
    try:
        with ExitStack() as stack:
            # Text that grows on a terminal is progress enough, and a bar would break its lines.
            report = None if live and sys.stdout.isatty() else stack.enter_context(progress("seconds"))
            for chunk in pipe.stream_generate(_input_of(source), **options):
                delta = chunk.get(OutputKeys.DELTA, "")
                if live and (delta := delta if printed else delta.lstrip()):
                    emit(delta, end="")
                    printed = True
                if report and _POSITION in chunk:
                    report(chunk[_POSITION], chunk.get(_DURATION))
    except StorageError:
        raise
    except ModelyardError as error:
        if printed:
            emit("")
        return error
    if live:
        emit("" if printed else chunk[OutputKeys.TEXT].strip())
    return {key: value for key, value in chunk.items() if key not in (OutputKeys.DELTA, _POSITION)}


def _input_of(source: Source) -> object:
    return source.path or sys.stdin.buffer
