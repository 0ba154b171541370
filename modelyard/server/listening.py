"""Opens the port, and runs an app on it until a signal comes."""

import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from modelyard.errors import ConfigError
from modelyard.server.gate import Access

# Longer than clients keep an idle connection, or one of them would now and then send on a connection as it closes.
KEEP_ALIVE_SECONDS = 75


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
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS))

    def exit_on_sigterm(self) -> None:
        """uvicorn finishes what is running, and then raises the signal again, which would skip our own closing."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "should_exit", True))
