"""`modelyard run --live`: one stream in, and its text out as it becomes final."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import typer

from modelyard.cli.console import Status, emit, note, to_json
from modelyard.cli.formats import Format
from modelyard.cli.sources import STDIN
from modelyard.registry.tasks import task_named
from modelyard.tasks import OutputKeys

if TYPE_CHECKING:
    from modelyard.pipelines import Pipeline

_PENDING, _KEYS = "pending", ("delta", "pending", "position", "language")
# Dim text that cannot wrap, and so cannot scroll. The cursor then goes back to where it began.
_SHOW, _ERASE = "\x1b7\x1b[?7l\x1b[2m{}\x1b[0m\x1b[?7h\x1b8", "\x1b[K"

Chunk = Mapping[str, Any]


def run_live(open_pipeline: Callable[[], "Pipeline"], inputs: Sequence[str], form: Format) -> Status:
    name, *others = inputs or [STDIN]
    if others or form.is_subtitles:
        raise typer.BadParameter("--live reads one stream, and writes text or JSON.")
    if name == STDIN and sys.stdin.isatty():
        raise typer.BadParameter("--live needs audio on stdin, as in: arecord -f S16_LE -r 16000 | modelyard run ...")
    with open_pipeline() as pipe:
        if OutputKeys.SEGMENTS not in task_named(pipe.task).result_keys:
            raise typer.BadParameter(f"{pipe.task} does not read audio, so it takes no --live.")
        if sys.stderr.isatty():
            note("Listening. Ctrl-C ends it.")
        with closing(pipe.stream_generate(sys.stdin.buffer if name == STDIN else name, live=True)) as chunks:
            (_print_json if form is Format.JSON else _print_lines)(_with_new_segments(chunks))
    return Status.OK


def _with_new_segments(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The last chunk, which has a duration, repeats every segment. So does each one's `text`, which is left out."""
    count = 0
    for chunk in chunks:
        new = chunk[OutputKeys.SEGMENTS][0 if chunk["duration"] is None else count :]
        count += len(new)
        yield {**{key: chunk[key] for key in _KEYS}, OutputKeys.SEGMENTS: new}


def _print_json(chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        emit(to_json(chunk))


def _print_lines(chunks: Iterable[Chunk]) -> None:
    """A line for each segment, which grows word by word. If the stream is cut off, the pending text ends it."""
    line = pending = ""
    try:
        for chunk in chunks:
            printed, line, pending = len(line), (line + chunk[OutputKeys.DELTA]).lstrip(), chunk[_PENDING]
            _draw(_ERASE)
            for segment in chunk[OutputKeys.SEGMENTS]:
                emit(segment[OutputKeys.TEXT][printed:])
                printed, line = 0, line[len(segment[OutputKeys.TEXT]) :].lstrip()
            emit(line[printed:], end="")
            pending = pending if line else pending.lstrip()
            _draw(_SHOW.format("".join(filter(str.isprintable, pending))))
    finally:
        _draw(_ERASE)
        if line or pending:
            emit(pending)


def _draw(codes: str) -> None:
    if sys.stdout.isatty():
        print(codes, end="", flush=True)
