"""What every request passes through: it is let in, read within limits, stopped if its client leaves, and recorded."""

import asyncio
import logging
import time
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.server.access import Access
from modelyard.server.bounds import Limits
from modelyard.server.errors import explain, over_limit
from modelyard.server.rush import RUSH
from modelyard.server.served import Service
from modelyard.server.visits import VISIT, Visit

OPEN_PATHS = frozenset({"/live", "/ready", "/health", "/docs", "/openapi.json"})
QUIET_ROUTES = frozenset({"/live", "/ready", "/health", "/metrics"})  # programs ask for them every few seconds
PIECE_BYTES = 2**18  # of an answer. The rest stays with its request, which keeps its place until the client has read

CLIENT_LEFT = 499  # nginx's status for it; it is recorded, and never sent
_GRACE_SECONDS = 1  # a `Connection` cuts a stalled reader first. This deadline is for other ASGI servers

_log = logging.getLogger("modelyard.server.access")


class Gate:
    def __init__(self, app: ASGIApp, service: Service, access: Access) -> None:
        self._app = app
        self._service = service
        self._access = access
        self._refusal = service.queue.refusal().response()  # made once, since a burst is mostly refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, start = Headers(scope=scope), time.perf_counter()
        visit = Visit(self._service.queue, headers.get("x-request-id", ""))
        client, outer = _Client(visit, headers, receive, send, self._service.limits), VISIT.set(visit)
        try:
            await self._answer_or_refuse(scope, client)
        except ClientDisconnect:
            pass
        finally:
            visit.end()
            self._record(scope, client, time.perf_counter() - start)
            VISIT.reset(outer)

    async def _answer_or_refuse(self, scope: Scope, client: "_Client") -> None:
        try:
            await self._answer(scope, client)
        except ClientDisconnect:
            raise
        except Exception as error:
            response = explain(error).response()
            if client.status is None:
                await response(scope, client.receive, client.send)

    async def _answer(self, scope: Scope, client: "_Client") -> None:
        if scope["path"].removeprefix(scope.get("root_path", "")) not in OPEN_PATHS:
            self._access.check_request(client.headers)
        if scope["method"] != "POST":
            await self._app(scope, client.receive, client.send)
            return
        if self._service.queue.is_full:
            await self._refusal(scope, client.receive, client.send)
            return
        client.visit.reserve(1)
        await client.read_body()
        if rush := scope.get(RUSH):
            await rush.lull()
        await client.while_present(self._app(scope, client.receive, client.send))

    def _record(self, scope: Scope, client: "_Client", seconds: float) -> None:
        """The route stands in for the path, which is the client's text."""
        route, metrics = getattr(scope.get("route"), "path_format", "other"), self._service.metrics
        status = client.status if client.answered else CLIENT_LEFT
        metrics.requests.labels(route, status).inc()
        metrics.seconds.labels(route).observe(seconds)
        fields = {
            "method": scope["method"],
            "route": route,
            "status": status,
            "ms": round(1000 * seconds, 1),
            "client": (scope.get("client") or [None])[0],
            "model": client.visit.model,
            **{f"{kind}_tokens": count for kind, count in client.visit.tokens.items()},
        }
        level = logging.DEBUG if route in QUIET_ROUTES and status == 200 else logging.INFO
        _log.log(level, "%s %s %s", scope["method"], route, status, extra={"fields": fields})


class _Client:
    """The other end of one request."""

    def __init__(self, visit: Visit, headers: Headers, receive: Receive, send: Send, limits: Limits) -> None:
        self.visit = visit
        self.headers = headers
        self.status: int | None = None
        self.answered = False
        self._receive = receive
        self._send = send
        self._limits = limits
        self._body: list[bytes] = []
        self._sending_since: float | None = None
        self._leaving: asyncio.Future[Message] | None = None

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
            late = over_limit("The body took too many seconds to come", seconds, "client_seconds", status=408)
            late.headers = {"Connection": "close"}
            raise late from None
        if max(declared, size) > limit:
            raise over_limit(f"The body has at least {max(declared, size):,} bytes", limit, name, status=413)

    async def receive(self) -> Message:
        body, self._body = b"".join(self._body), []
        return {"type": "http.request", "body": body, "more_body": False}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            headers = [*message.get("headers", ()), (b"x-request-id", self.visit.id.encode())]
            await self._send_timed({**message, "headers": headers})
            return
        body = message.get("body", b"")
        *pieces, last = [body[start : start + PIECE_BYTES] for start in range(0, len(body) or 1, PIECE_BYTES)]
        for piece in pieces:
            await self._send_timed({**message, "body": piece, "more_body": True})
        if not message.get("more_body"):
            self.answered = True
            self.visit.end()  # before the client can have its answer, and ask again
        await self._send_timed({**message, "body": last})

    async def _send_timed(self, message: Message) -> None:
        self._sending_since = time.monotonic()
        try:
            await self._send(message)
        except OSError as error:
            raise ClientDisconnect from error
        finally:
            self._sending_since = None
        if self._leaving and self._leaving.done() and not self.answered:  # a server may drop the piece in silence
            raise ClientDisconnect

    def _patience(self) -> float:
        """The seconds that are left for the piece being sent. A timer for each piece would slow a stream down."""
        waited = 0 if self._sending_since is None else time.monotonic() - self._sending_since
        if (left := self._limits.client_seconds + _GRACE_SECONDS - waited) <= 0:
            raise ClientDisconnect
        return left

    async def while_present(self, answering: Awaitable[None]) -> None:
        """Run the answer, and cancel it as soon as the client has left, or has stopped reading."""
        answer = asyncio.ensure_future(answering)
        self._leaving = leaving = asyncio.ensure_future(self._receive())  # after the body, only a disconnection comes
        try:
            while not (answer.done() or leaving.done()):
                await asyncio.wait([answer, leaving], timeout=self._patience(), return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() and not self.answered:
                raise ClientDisconnect
            await answer
        finally:
            answer.cancel()
            leaving.cancel()
