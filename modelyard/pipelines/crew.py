"""Runs blocking calls for asyncio, on a number of threads that does not grow with the calls.

A call is a generator. It has a worker thread while it runs hooks, and gives that up when it yields a `Wait`. One driver
thread then steps the engine for all the calls that wait for it. A thread ends when it has nothing to do.
"""

import asyncio
import contextlib
import contextvars
import math
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, NamedTuple

from modelyard.generation import Engine
from modelyard.pipelines.waits import Wait
from modelyard.runtime import cancellation

AHEAD = 2  # values that a call may be ahead of its reader, so that the engine need not stop while one is sent


class Crew:
    """An idle worker stays for `linger` seconds. Starting another stops the event loop until that thread has a core."""

    def __init__(self, workers: float = math.inf, linger: float = 0) -> None:
        self._linger = linger
        self._lock = threading.Lock()
        self._called = threading.Condition(self._lock)
        self._spare = workers
        self._idle = 0
        self._runnable: deque[_Call] = deque()
        self._parked: dict[Engine, dict[_Call, Wait]] = {}  # each of these engines has a driver

    async def run(self, moves: Generator[Any]) -> AsyncGenerator[Any]:
        """The generator's values. When the reader is cancelled or leaves, the work stops at its next step."""
        self._schedule(call := _Call(moves, self._park))
        try:
            while not isinstance(value := await call.read(), _End):
                yield value
        finally:
            call.cancel()
            self._withdraw(call)
        if value.error:
            raise value.error

    def _schedule(self, call: "_Call") -> None:
        with self._lock:
            if self._spare and len(self._runnable) >= self._idle:
                _start(self._work, "worker")
                self._spare -= 1
            self._runnable.append(call)
            self._called.notify()

    def _withdraw(self, call: "_Call") -> None:
        """A cancelled call does not wait for a worker, of which there may be none for long."""
        with self._lock:
            if call not in self._runnable:
                return
            self._runnable.remove(call)
        call.end(None)

    def _work(self) -> None:
        while call := self._next_runnable():
            call.resume()

    def _next_runnable(self) -> "_Call | None":
        with self._lock:
            self._idle += 1
            self._called.wait_for(lambda: self._runnable, self._linger)
            self._idle -= 1
            if self._runnable:
                return self._runnable.popleft()
            self._spare += 1
            return None

    def _park(self, call: "_Call", wait: Wait) -> None:
        with self._lock:
            if wait.engine not in self._parked:
                _start(lambda: self._drive(wait.engine), "driver")
            self._parked.setdefault(wait.engine, {})[call] = wait

    def _drive(self, engine: Engine) -> None:
        while self._has_parked(engine):
            try:
                engine.wait(lambda: self._due(engine))
            except BaseException as error:  # it was closed
                for call in self._waits(engine):
                    self._unpark(call, engine)
                    call.end(error)
            for call in self._due(engine):
                if self._unpark(call, engine).brief or call.cancelled:
                    call.resume()
                else:
                    self._schedule(call)

    def _has_parked(self, engine: Engine) -> bool:
        with self._lock:
            if not self._parked[engine]:
                del self._parked[engine]
            return engine in self._parked

    def _waits(self, engine: Engine) -> "dict[_Call, Wait]":
        return self._parked[engine].copy()  # with no lock, since the engine holds its own while it asks

    def _due(self, engine: Engine) -> "list[_Call]":
        return [call for call, wait in self._waits(engine).items() if call.cancelled or wait.ready()]

    def _unpark(self, call: "_Call", engine: Engine) -> Wait:
        with self._lock:
            return self._parked[engine].pop(call)


class _End(NamedTuple):
    error: BaseException | None


class _Call:
    """A generator, which one thread at a time advances, and the values that are on their way to its reader."""

    def __init__(self, moves: Generator[Any], park: Callable[["_Call", Wait], None]) -> None:
        self._moves = moves
        self._park = park
        self._context, self._cancelled = cancellation.cancellable()
        self._loop = asyncio.get_running_loop()
        self._values: asyncio.Queue[Any] = asyncio.Queue()
        self._reading = threading.Condition()
        self._unread = 0
        self._put_off: Wait | None = None  # until the reader has caught up

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    # In the event loop

    async def read(self) -> Any:
        value = await self._values.get()
        with self._reading:
            self._unread -= 1
            self._go_on()
        return value

    def cancel(self) -> None:
        with self._reading:
            self._cancelled.set()
            self._go_on()

    def _go_on(self) -> None:
        self._reading.notify()
        if wait := self._put_off:
            self._put_off = None
            self._park(self, wait)

    # In a thread

    def resume(self) -> None:
        """Run up to the next wait, or to the end."""
        try:
            while not self.cancelled:
                if isinstance(move := self._context.run(next, self._moves), Wait):
                    return self._pause(move)
                self._deliver(move)
        except (StopIteration, cancellation.Cancelled):
            pass
        except BaseException as error:
            return self.end(error)
        return self.end(None)

    def end(self, error: BaseException | None) -> None:
        try:
            self._context.run(self._moves.close)
        except BaseException as in_closing:
            error = error or in_closing
        self._post(_End(error))

    def _has_room(self) -> bool:
        return self._unread < AHEAD or self.cancelled

    def _pause(self, wait: Wait) -> None:
        with self._reading:
            if self._has_room():
                self._park(self, wait)
            else:
                self._put_off = wait

    def _deliver(self, value: Any) -> None:
        """A generator that never yields a `Wait` keeps its thread, since it may hold a lock or that thread's state."""
        with self._reading:
            self._reading.wait_for(self._has_room)
            self._unread += 1
        self._post(value)

    def _post(self, value: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._values.put_nowait, value)


def _start(work: Callable[[], None], role: str) -> None:
    threading.Thread(target=contextvars.Context().run, args=[work], name=f"modelyard {role}", daemon=False).start()
