"""What every request passes through: it is let in, read within limits, stopped if its client leaves, and counted."""

import asyncio
import time
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.server.access import OPEN_PATHS, Access
from modelyard.server.errors import ApiError, explain, over_limit
from modelyard.server.limits import Limits
from modelyard.server.served import Service

CLIENT_LEFT = 499  # nginx's status for it; it is counted, and never sent


class Gate:
    def __init__(self, app: ASGIApp, service: Service, access: Access) -> None:
        self._app = app
        self._service = service
        self._access = access
        self._admitted: set[_Client] = set()
        service.metrics.queue.set_function(self._depth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        client, start = _Client(Headers(scope=scope), receive, send, self._service.limits), time.perf_counter()
        try:
            await self._answer(scope, client)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = explain(error).response()
            if client.status is None:
                await response(scope, receive, client.send)
        finally:
            route, metrics = getattr(scope.get("route"), "path_format", "other"), self._service.metrics
            metrics.requests.labels(route, client.status if client.answered else CLIENT_LEFT).inc()
            metrics.seconds.labels(route).observe(time.perf_counter() - start)

    def _depth(self) -> int:
        """A request may run several calls, and a call whose client has left may take a while to notice."""
        waiting = sum(not client.answered for client in list(self._admitted))  # one that has its answer may ask again
        return max(waiting, sum(len(served.calls) for served in self._service.served.values()))

    async def _answer(self, scope: Scope, client: "_Client") -> None:
        if scope["path"].removeprefix(scope.get("root_path", "")) not in OPEN_PATHS:
            self._access.check_request(client.headers)
        if scope["method"] != "POST":
            await self._app(scope, client.receive, client.send)
            return
        if self._depth() >= (limit := self._service.limits.queue):
            message = f"The server's queue of {limit:,} requests is full (--limit queue). Try again shortly."
            raise ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})
        self._admitted.add(client)
        try:
            await client.read_body()
            await client.while_present(self._app(scope, client.receive, client.send))
        finally:
            self._admitted.remove(client)


class _Client:
    """The other end of one request."""

    def __init__(self, headers: Headers, receive: Receive, send: Send, limits: Limits) -> None:
        self.headers = headers
        self.status: int | None = None
        self.answered = False
        self._receive = receive
        self._send = send
        self._limits = limits
        self._body: list[bytes] = []

    async def read_body(self) -> None:
        is_upload = self.headers.get("content-type", "").lower().startswith("multipart/form-data")
        name = "upload_bytes" if is_upload else "json_bytes"
        limit: int = getattr(self._limits, name)
        declared, size, more = int(self.headers.get("content-length", 0)), 0, True
        try:
            async with asyncio.timeout(self._limits.client_seconds):
                while more and max(declared, size) <= limit:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    self._body.append(message.get("body", b""))
                    size, more = size + len(self._body[-1]), message.get("more_body", False)
        except TimeoutError:
            seconds = self._limits.client_seconds
            raise over_limit("The body took too many seconds to come", seconds, "client_seconds", status=408) from None
        if max(declared, size) > limit:
            raise over_limit(f"The body has at least {max(declared, size):,} bytes", limit, name, status=413)

    async def receive(self) -> Message:
        body, self._body = b"".join(self._body), []
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.answered = message["type"] == "http.response.body" and not message.get("more_body")
        try:
            async with asyncio.timeout(self._limits.client_seconds):
                await self._send(message)
        except OSError as error:  # TimeoutError is one
            raise ClientDisconnect from error

    async def while_present(self, answering: Awaitable[None]) -> None:
        """Run the answer, and cancel it as soon as nobody waits for it."""
        answer = asyncio.ensure_future(answering)
        leaving = asyncio.ensure_future(self._receive())  # after the body, the only message is a disconnection
        try:
            await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() and not self.answered:
                raise ClientDisconnect
            await answer
        finally:
            answer.cancel()
            leaving.cancel()
