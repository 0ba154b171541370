"""What every request passes through: it is let in, read within limits, stopped if its client leaves, and counted."""

import asyncio
import hmac
import ipaddress
import os
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.errors import ConfigError
from modelyard.server.bounds import Limits
from modelyard.server.errors import ApiError, explain, over_limit
from modelyard.server.served import Service

KEY_VARIABLE = "MODELYARD_API_KEY"
OPEN_PATHS = frozenset({"/health", "/docs", "/openapi.json"})

CLIENT_LEFT = 499  # nginx's status for it; it is counted, and never sent


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    key: str | None = field(repr=False)
    allow_no_key: bool

    @classmethod
    def from_environment(cls, *, allow_no_key: bool) -> "Access":
        key = os.environ.get(KEY_VARIABLE)
        if key is not None and not key.strip():
            raise ConfigError(f"{KEY_VARIABLE} is set, but empty. Give it a value, or unset it.")
        return cls(key and key.strip(), allow_no_key)

    @property
    def local_only(self) -> bool:
        return self.key is None and not self.allow_no_key

    def check_address(self, address: str) -> None:
        if self.local_only and not _is_loopback(address):
            raise ConfigError(
                f"Other machines can reach {address}, and there is no API key. "
                f"Set {KEY_VARIABLE}, or pass --allow-no-key to let anyone in."
            )

    def check_request(self, headers: Headers) -> None:
        if self.key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(self.key))
            if scheme.lower() != "bearer" or not right:
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise ApiError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        # Any web page can make a browser call a port on loopback, but not hide the name that it did so under.
        elif self.local_only and not all(map(_is_local, (f"//{headers.get('host')}", *headers.getlist("origin")))):
            raise ApiError(
                "Without an API key, this server answers only as localhost, and not to other sites' pages. "
                f"Start it with {KEY_VARIABLE} set, or with --allow-no-key.",
                status=403,
            )


def _is_local(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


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


@dataclass(eq=False)
class _Client:
    """The other end of one request."""

    headers: Headers
    _receive: Receive
    _send: Send
    _limits: Limits
    status: int | None = None
    answered: bool = False
    _body: list[bytes] = field(default_factory=list)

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
