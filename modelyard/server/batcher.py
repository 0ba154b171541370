"""Puts the items of concurrent requests into shared batches."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

BATCH_ITEMS = 64

_Share = asyncio.Future[list[Any]]


class Batcher:
    """Batches concurrent requests. What arrives during one batch makes up the next, so a lone request never waits."""

    def __init__(self, run: Callable[[list[Any]], Awaitable[list[Any]]]) -> None:
        self._run = run
        self._waiting: deque[tuple[list[Any], _Share]] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def __call__(self, items: list[Any]) -> list[Any]:
        """Each item's result. A long list queues again for each part, so that it holds nobody up."""
        results: list[Any] = []
        for start in range(0, len(items), BATCH_ITEMS):
            share = asyncio.get_running_loop().create_future()
            self._waiting.append((items[start : start + BATCH_ITEMS], share))
            if self._runner is None or self._runner.done():  # it works for no one request
                self._runner = asyncio.create_task(self._drain(), context=contextvars.Context())
            results += await share
        return results

    async def _drain(self) -> None:
        while self._waiting:
            batch: list[Any] = []
            places: dict[_Share, slice] = {}
            while self._waiting and len(batch) < BATCH_ITEMS:
                items, share = self._waiting.popleft()
                if not share.cancelled():
                    places[share] = slice(len(batch), len(batch) + len(items))
                    batch += items
            if places:
                running = asyncio.create_task(self._answer(batch, places))
                await asyncio.wait(places)  # until each is answered, or its client has left
                running.cancel()

    async def _answer(self, batch: list[Any], places: dict[_Share, slice]) -> None:
        try:
            results = await self._run(batch)
        except Exception as error:
            results = [error] * len(batch)
        for share, place in places.items():
            if not share.cancelled():
                share.set_result(results[place])
