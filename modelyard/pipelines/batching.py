"""The loop that takes every pipeline's items through `forward`, in order.

Items that can be collated share a call. A model that generates batches by itself, so its `forward` gives a `Job`, and
the loop keeps several of those under way. An item that fails goes on as a `Failure`, beside the others.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from modelyard.generation import Engine, Request
from modelyard.pipelines.collation import size
from modelyard.pipelines.items import Failure, attempt
from modelyard.pipelines.waits import Wait, waiting
from modelyard.runtime import cancellation

BATCHES_AHEAD = 16  # how many batches' worth of items are read at once, to find those that go well together
JOBS_AHEAD = 8  # for each request under way, how many finished jobs may pile up behind a slow one


@dataclass
class _Part:
    work: Coroutine[Any, Any, Any]
    request: Request | None = None  # the one that it awaits; None once it has its value
    value: Any = None


class Job:
    """One item's work for an engine: `work(piece)` for each piece. It is a coroutine that awaits `Request`s."""

    def __init__(self, engine: Engine, work: Callable[[Any], Coroutine[Any, Any, Any]], pieces: Iterable[Any]) -> None:
        self.engine = engine
        self.error: Exception | None = None
        self._unstarted: Iterator[Coroutine[Any, Any, Any]] | None = map(work, pieces)
        self._parts: deque[_Part] = deque()
        self._value: Any = None

    @property
    def requests(self) -> list[Request]:
        return [part.request for part in self._parts if part.request]

    @property
    def can_start(self) -> bool:
        """Whether another piece may begin now."""
        return self._unstarted is not None

    @property
    def done(self) -> bool:
        return self._unstarted is None and not self._parts

    def take(self, value: Any) -> None:
        """Receive each piece's value, in order."""
        self._value = value

    def outputs(self) -> Any:
        """What `forward` stands for, once every piece is taken."""
        return self._value

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.outputs()

    def finish(self, width: int = 1) -> Any:
        """Run it by itself, with up to `width` pieces under way."""
        deque(waiting(moves([self], lambda: width)), maxlen=0)
        return self.result()

    def advance(self, *, start: bool = False) -> None:
        """Let each piece go on whose request is done, after beginning another if asked. It never waits."""
        try:
            if start and self._unstarted is not None:
                if (work := next(self._unstarted, None)) is None:
                    self._unstarted = None
                else:
                    self._parts.append(_Part(work))
                    self._resume(self._parts[-1])
            for part in self._parts:
                while part.request and part.request.done:
                    self._resume(part)
            while self._parts and self._parts[0].request is None:
                self.take(self._parts.popleft().value)
        except Exception as error:
            self.error = error
            self.close()

    def close(self) -> None:
        for request in self.requests:
            self.engine.cancel(request)
        self._parts.clear()
        self._unstarted = None

    def _resume(self, part: _Part) -> None:
        try:
            part.request = request = part.work.send(None)
        except StopIteration as end:
            part.request, part.value = None, end.value
        else:
            self.engine.submit(request)


def moves(outputs: Iterable[Any], width: Callable[[], int]) -> Generator[Any]:
    """After each move, yield the earliest of `forward`'s outputs, until it `is_done`. Then the next takes its place.

    A move begins a job's next piece, or takes the next output, while fewer than `width()` requests are under way.
    Otherwise it yields a `Wait` for one of them.
    """
    outputs, queue, jobs = iter(outputs), deque[Any](), list[Job]()
    try:
        while True:
            cancellation.check()  # hours of silence never reach the engine, which checks too
            if queue:
                yield (first := queue[0])
                if is_done(first):
                    queue.popleft()
                    continue
            jobs = [job for job in jobs if not job.done]
            requests = [request for job in jobs for request in job.requests]
            room = len(requests) < width()
            if room and (ready := next((job for job in jobs if job.can_start), None)):
                ready.advance(start=True)
            elif room and len(queue) < width() * JOBS_AHEAD and (more := list(itertools.islice(outputs, 1))):
                queue += more
                jobs += [output for output in more if isinstance(output, Job)]
            elif jobs:
                yield Wait(jobs[0].engine, lambda: any(request.done for request in requests))  # noqa: B023
                for job in jobs:
                    job.advance()
            else:
                return
    finally:
        for job in jobs:
            job.close()


def is_done(output: Any) -> bool:
    return not isinstance(output, Job) or output.done


def in_batches(
    items: Iterable[Any], batch_size: int, group: Callable[[Any], Hashable], run: Callable[[list[Any]], list[Any]]
) -> Iterator[Any]:
    """Yield each item's output, or its `Failure`, in order. Items of one `group` and of like size run together."""
    items = iter(items)
    while window := list(itertools.islice(items, batch_size * BATCHES_AHEAD if batch_size > 1 else 1)):
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for place, item in enumerate(window):
            if not isinstance(item, Failure):
                groups[group(item)].append(place)
        for places in groups.values():
            places.sort(key=lambda place: size(window[place]))
            for start in range(0, len(places), batch_size):
                batch = places[start : start + batch_size]
                for place, output in zip(batch, _isolating(run, [window[place] for place in batch]), strict=True):
                    window[place] = output
        yield from window


def _isolating(run: Callable[[list[Any]], list[Any]], batch: list[Any]) -> list[Any]:
    """When a batch fails, run its items alone, so that only those at fault fail."""
    outputs = attempt(run, batch)
    if not isinstance(outputs, Failure):
        return list(outputs)
    return [outputs] if len(batch) == 1 else [_isolating(run, [item])[0] for item in batch]
