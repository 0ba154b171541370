"""A rank's process as its parent sees it, and one exchange with all of them, whose errors name the rank at fault."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait
from typing import Any

from modelyard.errors import MachineError
from modelyard.models.backends.ranks.worker import Fault, Whereabouts

PROBE_SECONDS = 2
EXIT_SECONDS = 10

TIMEOUT_VARIABLE = "MODELYARD_RANK_TIMEOUT"
GRACE_SECONDS = 5  # after one rank has raised: the others may be waiting for it in a collective, and would for ever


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


def exchange(processes: Sequence[RankProcess], message: bytes, timeout: float) -> list[Any]:
    """Every rank's result or `Fault`. If this raises, the ranks are out of step and must be stopped."""
    for process in processes:
        with _watching(process, timeout):
            if process.channel.poll():  # it has died. A write would raise SIGPIPE, which the program may not ignore
                raise EOFError
            process.channel.send_bytes(message)

    answers: dict[int, Any] = {}
    deadline = time.monotonic() + timeout
    silent = list(processes)
    while silent and (ready := wait([process.channel for process in silent], deadline - time.monotonic())):
        process = next(process for process in silent if process.channel in ready)
        silent.remove(process)
        with _watching(process, timeout):
            answers[process.rank] = process.channel.recv()
        if isinstance(answers[process.rank], Fault):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)

    if silent:
        for rank, answer in answers.items():
            if isinstance(answer, Fault):
                raise answer.error(rank, shared=False)
        raise _hung(silent, timeout)
    return [answers[process.rank] for process in processes]


def unwrap(answers: list[Any]) -> list[Any]:
    faults = {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, Fault)}
    for rank, fault in faults.items():
        raise fault.error(rank, shared=len(faults) == len(answers))
    return answers


@contextlib.contextmanager
def _watching(process: RankProcess, timeout: float) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise _hung([process], timeout) from None
    except (EOFError, OSError):
        raise MachineError(f"Rank {process.rank} {process.ending()}. The next call starts the ranks again.") from None


def _hung(silent: Sequence[RankProcess], timeout: float) -> MachineError:
    """Ranks that wait for a hung one are silent too, but they have entered a collective that it has not."""
    found = {process.rank: process.whereabouts() for process in silent}
    least = min(each.collectives for each in found.values())
    names = " and ".join(f"{rank} ({each.place})" for rank, each in found.items() if each.collectives == least)
    return MachineError(
        f"Rank {names} gave no answer in {timeout:g} seconds. The next call starts the ranks again. "
        f"If the work takes longer, set {TIMEOUT_VARIABLE}."
    )
