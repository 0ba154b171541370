"""Answers that are sent a piece at a time, as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self, TypeVar

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from modelyard.server.bodies import to_json
from modelyard.server.errors import explain

_Value = TypeVar("_Value")

ALSO_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
"""For a route's `responses`."""


class EventStream(StreamingResponse):
    """Sends each event as JSON, and then `[DONE]`. However it ends, the events' source is closed."""

    media_type = "text/event-stream"

    @classmethod
    async def start(cls, events: AsyncGenerator[Any]) -> Self:
        """Wait for the first event, so that a request that is refused still gets its status."""
        return cls(events, await anext(events, None))

    def __init__(self, events: AsyncGenerator[Any], first: Any) -> None:
        self._events = events
        super().__init__(self._lines(first), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await self.stream_response(send)  # the gate watches for the client's leaving

    async def _lines(self, first: Any) -> AsyncGenerator[bytes]:
        try:
            yield _line(first)
            async for event in self._events:
                yield _line(event)
        except Exception as error:
            yield _line(explain(error).body)
        else:
            yield b"data: [DONE]\n\n"


class NamedEventStream(EventStream):
    """Each event is named by its `type`. The source itself tells of the end, and of a failure."""

    async def _lines(self, first: Any) -> AsyncGenerator[bytes]:
        yield _named_line(first)
        async for event in self._events:
            yield _named_line(event)


def _named_line(event: Any) -> bytes:
    return f"event: {event['type']}\n".encode() + _line(event)


def _line(event: Any) -> bytes:
    return b"data: " + to_json(event) + b"\n\n"


async def merged(streams: Sequence[AsyncGenerator[_Value]]) -> AsyncGenerator[tuple[int, _Value]]:
    """Read streams side by side, and yield each value with its stream's index. If one fails, all of them stop."""
    if len(streams) == 1:  # a task and a queue would add a fifth to the cost of sending a token
        async with aclosing(streams[0]) as stream:
            async for value in stream:
                yield 0, value
        return
    arrivals: asyncio.Queue[tuple[int, _Value] | Exception | None] = asyncio.Queue(1)

    async def read(index: int) -> None:
        try:
            async with aclosing(streams[index]) as stream:
                async for value in stream:
                    await arrivals.put((index, value))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    readers = [asyncio.create_task(read(index)) for index in range(len(streams))]
    try:
        for _ in readers:
            while arrival := await arrivals.get():
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for reader in readers:
            reader.cancel()
