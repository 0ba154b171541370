"""Puts off the admitted requests while connections pour in, so that each of those soon learns if it has a place."""

import asyncio
import time
from collections import deque

RUSH = "modelyard.rush"
"""Its key in a request's scope. Other ASGI servers have none."""

MOST_SECONDS = 1  # a rush that lasts longer is a flood, and the models must not stand idle for that
FLOOD_SECONDS = 4  # in which nothing is then put off, so a flood holds them up for a fifth of the time at most


class Rush:
    """A rush lasts for as long as every turn of the event loop accepts a connection."""

    def __init__(self) -> None:
        self._connected = False  # since the last turn
        self._joined = 0  # the line, since the last turn
        self._line: deque[asyncio.Event] = deque()
        self._flood_until = 0.0

    def note_connection(self) -> None:
        self._connected = True

    async def lull(self) -> None:
        if not self._line:
            if not self._connected or (now := time.monotonic()) < self._flood_until:
                return
            asyncio.get_running_loop().call_soon(self._turn, now + MOST_SECONDS)
        self._line.append(called := asyncio.Event())
        self._joined += 1
        await called.wait()

    def _turn(self, deadline: float) -> None:
        """In a lull the line shrinks by one a turn. All of it at once would keep the next connection waiting."""
        count = 0 if self._connected else min(self._joined + 1, len(self._line))
        if (now := time.monotonic()) > deadline:
            count, self._flood_until = len(self._line), now + FLOOD_SECONDS
        for _ in range(count):
            self._line.popleft().set()
        self._connected, self._joined = False, 0
        if self._line:
            asyncio.get_running_loop().call_soon(self._turn, deadline)
