"""Lets a cancelled task stop the blocking call that a thread runs for it."""

import contextvars
import threading

_flag: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Unwinds work that nobody waits for any more. Like KeyboardInterrupt, it is not an item's failure."""


def check() -> None:
    event = _flag.get()
    if event is not None and event.is_set():
        raise Cancelled


def cancellable() -> tuple[contextvars.Context, threading.Event]:
    """A copy of the current context to run work in, and the event that makes `check` raise there."""
    context, cancelled = contextvars.copy_context(), threading.Event()
    context.run(_flag.set, cancelled)
    return context, cancelled
