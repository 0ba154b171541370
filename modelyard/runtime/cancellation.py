"""Runs blocking calls for asyncio, and lets a cancelled task stop the one that a thread runs for it."""

import contextvars
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

_flag: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)

_END = object()


class Cancelled(BaseException):
    """Unwinds work that nobody waits for any more. Like KeyboardInterrupt, it is not an item's failure."""


def check() -> None:
    event = _flag.get()
    if event is not None and event.is_set():
        raise Cancelled


async def in_thread(start: Callable[[], Generator[Any]]) -> AsyncGenerator[Any]:
    """Iterate a blocking generator. When the reader is cancelled or leaves, the work stops at its next step.

    Each one gets a thread of its own: a shared pool would cap how many requests can join the engine's batch.
    """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    def values() -> Generator[Any]:
        yield from start()

    def advance() -> Any:
        return next(generator, _END)

    context, cancelled = contextvars.copy_context(), threading.Event()
    context.run(_flag.set, cancelled)
    generator, worker = values(), ThreadPoolExecutor(1, thread_name_prefix="modelyard")
    try:
        while (value := await asyncio.wrap_future(worker.submit(context.run, advance))) is not _END:
            yield value
    finally:
        cancelled.set()
        worker.submit(context.run, generator.close)  # after any `next` that is still running
        worker.shutdown(wait=False)
