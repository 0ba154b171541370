"""Runs a pipeline's blocking calls for asyncio."""

from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from modelyard.runtime.cancellation import cancellable_context

_END = object()


async def in_thread(start: Callable[[], Generator[Any, None, None]]) -> AsyncGenerator[Any, None]:
    """Iterate a blocking generator. When the reader is cancelled or leaves, the work stops at its next step.

    Each one gets a thread of its own: a shared pool would cap how many requests can join the engine's batch.
    """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    def values() -> Generator[Any, None, None]:
        yield from start()

    def advance() -> Any:
        return next(generator, _END)

    context, cancelled = cancellable_context()
    generator, worker = values(), ThreadPoolExecutor(1, thread_name_prefix="modelyard")
    try:
        while (value := await asyncio.wrap_future(worker.submit(context.run, advance))) is not _END:
            yield value
    finally:
        cancelled.set()
        worker.submit(context.run, generator.close)  # after any `next` that is still running
        worker.shutdown(wait=False)
