"""Results go to stdout and everything else to stderr. No text is ever read as markup or as a terminal's code."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from modelyard.errors import PipelineError, StorageError

LOG_INTERVAL = 30.0  # seconds
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")  # all but the tab

Report = Callable[[float, float | None], None]


class Status(IntEnum):
    """Exit statuses. Typer adds 2 for a wrong command line and 130 for Ctrl-C."""

    OK = 0
    ERROR = 1
    INPUTS_FAILED = 3


def printable(text: str) -> str:
    """One line, with its control characters spelled as in Python."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def emit(text: str, *, end: str = "\n") -> None:
    """A file or a pipe gets the text exactly."""
    if sys.stdout.isatty():
        text = "\n".join(map(printable, text.split("\n")))
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        raise  # Typer ends quietly
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        raise StorageError(f"Cannot write to stdout: {error.strerror}.") from error


def note(*lines: str, end: str = "\n") -> None:
    print(*map(printable, lines), sep="\n", end=end, file=sys.stderr, flush=True)


def emit_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns, a row to a line however narrow the terminal, so that grep finds whole rows."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, color_system=None, width=sys.maxsize)
    with console.capture() as captured:
        console.print(table)
    emit("\n".join(line.rstrip() for line in captured.get().splitlines()))


def to_json(value: object) -> str:
    """One line of strict JSON: arrays become lists, bytes become base64, and NaN and infinities become null."""
    import pydantic_core

    try:
        return pydantic_core.to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=_to_list).decode()
    except ValueError as error:
        raise PipelineError(f"The result cannot be written as JSON: {error}") from error


def _to_list(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise ValueError(f"it holds a {type(value).__name__}")
    return value.tolist()


@contextmanager
def progress(unit: str, total: float | None = None, done: int = 0) -> Iterator[Report]:
    """Yield a function that takes how many units are done, and how many there are if that is known."""
    if sys.stderr.isatty():  # a bar there, and a line now and then elsewhere
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
        # Rich keeps what is printed clear of the bar by sending it to stderr, which is wrong for a redirected stdout.
        with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task(unit.capitalize(), total=total, completed=done)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return

    due = 0.0

    def log(done: float, total: float | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            note(f"{done:,.0f} {unit}" if total is None else f"{done:,.0f} of {total:,.0f} {unit}")
            due = time.monotonic() + LOG_INTERVAL

    yield log
