"""Progress on stderr: a bar on a terminal, and a line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from modelyard.cli.console import note

LOG_INTERVAL = 30.0  # seconds

Report = Callable[[float, float | None], None]


@contextmanager
def progress(unit: str, total: float | None = None, done: int = 0) -> Iterator[Report]:
    """Yield a function that takes how many units are done, and how many there are if that is known."""
    if sys.stderr.isatty():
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
