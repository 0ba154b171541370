"""Deadlines for what an app cannot see: headers that never end, and the last bytes of an answer that is not read."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from modelyard.server.rush import RUSH, Rush

LOST = "modelyard.lost"
"""The key, in a request's scope, of a future that tells of its connection's end without reading its body."""

HEADER_BYTES = 2**16
PIPELINED = 256  # requests that a client may send ahead of their answers


class _Deadline:
    """Cuts the connection, unless it is stopped in time. Closing it would wait for the client to read."""

    def __init__(self, transport: asyncio.Transport, seconds: float) -> None:
        self._transport = transport
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._seconds, self._transport.abort)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None


class Connection(HttpToolsProtocol):
    def __init__(self, *, client_seconds: float, rush: Rush, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds = client_seconds
        self._rush = rush
        self._lost = self.loop.create_future()
        self._header_bytes = 0  # of those that are not yet complete, before a body or after it

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that writing pauses for any byte that the system does not take
        self._asking, self._reading = _Deadline(transport, self._seconds), _Deadline(transport, self._seconds)
        self._asking.start()
        self._rush.note_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set_result(None)
        self._asking.stop()
        self._reading.stop()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:  # headers, or the rest of a body that was refused
            self._asking.start()
        if self._header_bytes > HEADER_BYTES:
            self.send_400_response(f"The headers have more than {HEADER_BYTES:,} bytes.")
        elif len(self.pipeline) > PIPELINED:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._asking.stop()
        cast("dict[str, Any]", self.scope).update({RUSH: self._rush, LOST: self._lost})
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and self.cycle.more_body:  # it was refused before all of its body had come
            self._asking.start()

    def pause_writing(self) -> None:
        self._reading.start()
        super().pause_writing()

    def resume_writing(self) -> None:
        self._reading.stop()
        super().resume_writing()
