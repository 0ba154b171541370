"""Puts off the work that can wait while new connections pour in, so that each of them soon learns if it has a place."""

import asyncio
import time
from collections import deque

RUSH = "modelyard.rush"
"""Its key in a request's scope. Other ASGI servers have none."""

MOST_SECONDS = 1  # after which work goes on beside the connections, however long they keep coming


class Rush:
    """A rush lasts for as long as every turn of the event loop accepts a connection."""

    def __init__(self) -> None:
        self._connected = False  # since the last turn
        self._joined = 0  # the line, since the last turn
        self._line: deque[tuple[float, asyncio.Event]] = deque()

    def note_connection(self) -> None:
        self._connected = True

    async def lull(self) -> None:
        if not (self._connected or self._line):
            return
        if not self._line:
            asyncio.get_running_loop().call_soon(self._turn)
        self._line.append((time.monotonic() + MOST_SECONDS, called := asyncio.Event()))
        self._joined += 1
        await called.wait()

    def _turn(self) -> None:
        """The line shrinks by one in a turn. All of it at once would keep the next connection waiting."""
        if not self._connected or self._line[0][0] < time.monotonic():
            for _ in range(min(self._joined + 1, len(self._line))):
                self._line.popleft()[1].set()
        self._connected, self._joined = False, 0
        if self._line:
            asyncio.get_running_loop().call_soon(self._turn)
