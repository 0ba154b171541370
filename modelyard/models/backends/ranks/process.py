"""One rank's process, as its parent sees it."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection

from modelyard.models.backends.ranks.messages import Whereabouts

PROBE_SECONDS = 2
EXIT_SECONDS = 10


class RankProcess:
    """A fresh interpreter, so that nothing of the parent's `__main__` runs again."""

    def __init__(self, rank: int, environment: Mapping[str, str], store: int, timeout: float) -> None:
        self.rank = rank
        # The garbage collector closes our ends. `kill` must not: it may run while another thread reads.
        (self.channel, channel), (self._probe, probe) = _pipe(timeout), _pipe(PROBE_SECONDS)
        with channel, probe:
            started: Future[subprocess.Popen[bytes]] = Future()
            arguments = (started, environment, (channel.fileno(), probe.fileno(), store))
            self._keeper = threading.Thread(target=_keep, args=arguments, name=f"rank {rank}", daemon=True)
            self._keeper.start()
            self._process = started.result()
        self.pid = self._process.pid

    def whereabouts(self) -> Whereabouts:
        """Ask a rank that has not answered. One that cannot even say this counts as the furthest behind."""
        try:
            self._probe.send_bytes(b"?")
            found: Whereabouts = self._probe.recv()
        except (EOFError, OSError):
            return Whereabouts(-1, "frozen")
        return found

    def ending(self) -> str:
        """How a rank whose channel has closed came to its end."""
        self._keeper.join(EXIT_SECONDS)
        status = self._process.returncode
        if status is None:
            return "closed its connection"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, as happens when memory runs out"
        return (
            f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        )

    def kill(self) -> None:
        self._process.kill()
        if self._keeper is not threading.current_thread():  # the garbage collector runs in any thread
            self._keeper.join(EXIT_SECONDS)


def _pipe(timeout: float) -> tuple[Connection, Connection]:
    """The first end raises BlockingIOError after `timeout` seconds, even in the middle of a message."""
    ours, theirs = socket.socketpair()
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(round(timeout * 1e6), 10**6)))
    for end in (ours, theirs):
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return Connection(ours.detach()), Connection(theirs.detach())


def _keep(started: Future[subprocess.Popen[bytes]], environment: Mapping[str, str], files: tuple[int, ...]) -> None:
    """Linux kills a rank when the thread that started it ends, so each has a thread that lasts as long as it does."""
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "modelyard.models.backends.ranks", *map(str, (os.getpid(), *files))],
            env=environment,
            pass_fds=files,
            stdin=subprocess.DEVNULL,
            stdout=2,  # the parent's stdout is for results
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
    except Exception as error:
        started.set_exception(error)
        return
    started.set_result(process)
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        os.killpg(process.pid, signal.SIGKILL)  # whatever the rank started; its id is not free until it is reaped
    process.wait()
