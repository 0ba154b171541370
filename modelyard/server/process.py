"""What a process that only serves does for itself: its heaps, its open files, and its signals."""

import contextlib
import ctypes
import logging
import os
import platform
import signal
import sys
import threading

from modelyard.server.listening import Server

CLOSING_SECONDS = 4  # for the pipelines, once the clients have had their time
_M_ARENA_MAX = -8  # from malloc.h

_log = logging.getLogger("modelyard.server")


def prepare() -> None:
    signal.signal(signal.SIGTERM, _exit_at_once)  # a container's first process has no default action
    if platform.libc_ver()[0] == "glibc":  # it gives each thread a heap, in which a step's arrays would stay
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
    if sys.platform != "win32":  # each connection is a file, and the usual soft limit is 1,024
        import resource

        with contextlib.suppress(ValueError):  # macOS refuses an unlimited one
            resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)


def stop_on_signals(server: Server, client_seconds: float) -> list[int]:
    """The first signal stops the server, and is put in the list. A second ends the process, and so does a deadline."""
    received: list[int] = []
    watchdog = threading.Timer(client_seconds + CLOSING_SECONDS, _give_up)
    watchdog.daemon = True

    def stop(number: int, frame: object) -> None:
        if received:
            _exit_at_once(number, frame)
        received.append(number)
        server.should_exit = True
        watchdog.start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    return received


def _exit_at_once(number: int, frame: object) -> None:
    os._exit(128 + number)


def _give_up() -> None:
    _log.error("A pipeline is still at work. Exiting without it.")
    os._exit(1)
