"""Runs a pipeline over a whole file, resuming where an earlier run stopped."""

import hashlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from modelyard.cli.arguments import as_chat
from modelyard.cli.console import Status, note
from modelyard.cli.results import ResultsFile
from modelyard.cli.rows import Row, file_rows
from modelyard.errors import ConfigError, InputError

if TYPE_CHECKING:
    from modelyard.pipelines import Pipeline

LOG_INTERVAL = 30.0  # seconds between lines of progress, where stderr is not a terminal
# A run that was killed for its use of memory must be able to resume with less.
_MAY_CHANGE = frozenset({"batch_size", "threads", "local_files_only"})


def run_file(build: Callable[[], "Pipeline"], path: Path, output: Path, *, column: str | None, chat: bool) -> Status:
    """`build` is called last, so that a mistake in either file is reported before a model is downloaded."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file." if path.exists() else f"There is no file {path}.")
    results = ResultsFile(output.resolve())
    if any(written.exists() and written.samefile(path) for written in (results.path, results.manifest)):
        raise ConfigError(f"{path} is both the input and the output. Choose another --output.")
    total = sum(1 for _ in file_rows(path, column))
    if not total:
        raise InputError(f"{path} holds no inputs.")
    with path.open("rb") as file:
        source = {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "column": column, "chat": chat}

    with results.locked():
        results.resume(file_rows(path, column), source)
        with build() as pipe:
            results.start(source, _identity(pipe.config))
            if results.written:
                note(f"Resuming: {results.written:,} of {total:,} rows are done.")
            rows = islice(file_rows(path, column), results.written, None)
            with _progress(results.written, total) as report:
                for row, outcome in _outcomes(pipe, rows, chat):
                    results.append(row, outcome)
                    report(results.written)

    note(f"{output}: {results.written - results.failed:,} succeeded, {results.failed:,} failed.")
    if not results.failed:
        return Status.OK
    note(f"The first failure is on {results.first_failure}")
    return Status.INPUTS_FAILED


def _identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config, without the settings that only change how fast the same results come."""
    return {
        key: _identity(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in _MAY_CHANGE
    }


def _outcomes(pipe: "Pipeline", rows: Iterable[Row], chat: bool) -> Iterator[tuple[Row, object]]:
    """Each row with its result or error, in order."""
    waiting: deque[Row] = deque()

    def feed(readable: Iterable[Row]) -> Iterator[object]:
        for row in readable:
            waiting.append(row)
            value = deepcopy(row.value)  # a pipeline may change its input, and the row is yet to be recorded
            yield as_chat(value) if chat else value

    # Each stretch of readable rows is one call, so unreadable ones never pile up behind the pipeline's read-ahead.
    for unreadable, stretch in groupby(rows, key=lambda row: row.error is not None):
        if unreadable:
            yield from ((row, InputError(row.error)) for row in stretch)
        else:
            yield from ((waiting.popleft(), outcome) for outcome in pipe(feed(stretch), on_error="return"))


@contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of rows done: it draws a bar on a terminal, and logs elsewhere."""
    if sys.stderr.isatty():
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Rows", total=total, completed=done)
            yield lambda done: bar.update(task, completed=done)
        return

    due = 0.0

    def log(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            note(f"{done:,} of {total:,} rows")
            due = time.monotonic() + LOG_INTERVAL

    yield log
