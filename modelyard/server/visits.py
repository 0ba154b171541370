"""A request's stay in the server: its id, its places in the queue, and what the log will say of it."""

import contextvars
import re
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from modelyard.server.errors import ApiError

_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class Queue:
    """Counts the places of the requests that run or wait."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self.lock = threading.RLock()

    @property
    def is_full(self) -> bool:
        return self.taken >= self.limit

    def refusal(self) -> ApiError:
        message = f"The server's queue of {self.limit:,} requests is full (--limit queue). Try again shortly."
        return ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})


class Visit:
    """Its places are given back once it has ended, and the work that it started has too."""

    def __init__(self, queue: Queue, id: str = "") -> None:
        self.id = id if _ID.fullmatch(id) else f"req_{secrets.token_hex(12)}"
        self.model: str | None = None
        self.tokens: Counter[str] = Counter()
        self._queue = queue
        self._places = 0
        self._calls = 0
        self._ended = False

    def reserve(self, places: int) -> None:
        """Have that many in all, or refuse the request. One that is larger than the queue needs all of it."""
        queue = self._queue
        with queue.lock:
            more = 0 if self._ended else max(0, min(places, queue.limit) - self._places)
            if queue.taken + more > queue.limit:
                queue.taken -= self._places  # now, or requests that are being refused would keep each other out
                self._places = 0
                raise queue.refusal()
            queue.taken += more
            self._places += more

    def count(self, kind: str, tokens: int) -> None:
        with self._queue.lock:
            self.tokens[kind] += tokens

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._queue.lock:
            self._calls += 1
        try:
            yield
        finally:
            with self._queue.lock:
                self._calls -= 1
                self._settle()

    def end(self) -> None:
        with self._queue.lock:
            self._ended = True
            self._settle()

    def _settle(self) -> None:
        if self._ended and not self._calls:
            self._queue.taken -= self._places
            self._places = 0


VISIT: contextvars.ContextVar[Visit] = contextvars.ContextVar("visit")
"""The one that the running code works for."""
