"""Opens the port, and answers on it from before the models are loaded until the last request has ended."""

import asyncio
import functools
import logging
import socket
import threading
from concurrent.futures import Future
from typing import Any, Self

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from modelyard.errors import ConfigError
from modelyard.server.access import Access
from modelyard.server.bounds import Limits
from modelyard.server.connections import LOST, Connection
from modelyard.server.errors import ApiError
from modelyard.server.rush import Rush
from modelyard.server.visits import Queue

# Longer than clients keep an idle connection, or one of them would now and then send on a connection as it closes.
KEEP_ALIVE_SECONDS = 75

_log = logging.getLogger("modelyard.server")


def listen(host: str, port: int, *, allow_no_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        Access.from_environment(allow_no_key=allow_no_key).check_address(str(address[0]))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it made
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Runs in a thread, within a `with` block. Until it is given its app, a queue's worth of requests may wait."""

    def __init__(self, listener: socket.socket, limits: Limits) -> None:
        connection: Any = functools.partial(Connection, client_seconds=limits.client_seconds, rush=Rush())
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            http=connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._seconds = limits.client_seconds
        self._early = Queue(limits.queue)
        self._app: Future[ASGIApp] = Future()
        self._thread = threading.Thread(target=self.run, args=[[listener]], name="http")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._app.done():
            self.open(ApiError("The server could not load its models.", status=503).response())
        self.should_exit = True
        self.join()

    def open(self, app: ASGIApp) -> None:
        self._app.set_result(app)

    def join(self) -> None:
        """Wait until `should_exit` has been set, and the last request has ended."""
        while self._thread.is_alive():
            self._thread.join(0.1)  # a wait with no end would keep signals' handlers from running

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Stopping. The requests under way have %g seconds.", self._seconds)
        asyncio.get_running_loop().call_later(self._seconds, self._cut_connections)
        await super().shutdown(sockets)

    def _cut_connections(self) -> None:
        if left := list(self.server_state.connections):
            _log.warning("Cutting the %d connections that are left.", len(left))
        for connection in left:
            connection.transport.abort()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app.result() if self._app.done() else await self._while_loading(scope)
        await app(scope, receive, send)

    async def _while_loading(self, scope: Scope) -> ASGIApp:
        not_ready = ApiError("The models are loading.", status=503, code="not_ready").response()
        if scope["path"] == "/live":
            return JSONResponse({"status": "ok"})
        if scope["path"] == "/ready":
            return not_ready
        if self._early.is_full:
            return self._early.refusal().response()
        self._early.taken += 1
        await asyncio.wait([self._loaded, scope[LOST]], return_when=asyncio.FIRST_COMPLETED)
        self._early.taken -= 1
        return self._app.result() if self._app.done() else not_ready

    @functools.cached_property
    def _loaded(self) -> asyncio.Future[ASGIApp]:
        return asyncio.wrap_future(self._app)
