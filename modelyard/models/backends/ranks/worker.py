"""What runs in a rank's process, and what it sends to its parent over a private connection."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from modelyard import errors
from modelyard.errors import require
from modelyard.runtime.devices import Device

_PR_SET_PDEATHSIG = 1


class Fault(NamedTuple):
    """An exception in a rank. It travels as text, since not every exception survives a pickle."""

    kind: type[errors.ModelyardError] | None  # None for an exception that is not modelyard's
    message: str
    trace: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        ours = (base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        kind = next(ours, None) if isinstance(error, errors.ModelyardError) else None
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        if not kind and errors.blame_for(error) is errors.Blame.MACHINE:
            kind = errors.MachineError
        return cls(kind, message, "".join(traceback.format_exception(error)))

    def error(self, rank: int, *, shared: bool) -> errors.ModelyardError:
        """A mistake that all the ranks `shared` is the user's, and reads as it would in one process."""
        message = self.message if self.kind and shared else f"Rank {rank} failed: {self.message}"
        error = (self.kind or errors.ModelError)(message)
        error.__cause__ = RankTraceback(f"in rank {rank}\n{self.trace}")
        return error


class RankTraceback(Exception):
    """Shows a rank's traceback above its parent's."""


class Whereabouts(NamedTuple):
    """What a busy rank says when it is asked."""

    collectives: int  # how many it has entered
    place: str


def pack(value: Any) -> bytes:
    """For `Connection.send_bytes`. Its `send` has a pickler of its own, with which torch shares a tensor's memory."""
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


class Worker:
    """Each message is one of these methods, with its arguments."""

    def __init__(self, store: int) -> None:
        self._store = store
        self._group: Any = None

    def count_gpus(self) -> int:
        self._torch: Any = require("torch", extra="torch", purpose="Running on several ranks")
        return int(self._torch.cuda.device_count())

    def join(self, first: Device, timeout: float) -> None:
        """`timeout` is longer than the parent's, which can tell the hung rank from those that wait for it."""
        torch, rank, size = self._torch, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._device = str(first._replace(number=first.number + rank))
        if first.kind == "cuda":
            torch.cuda.set_device(self._device)
        torch.set_grad_enabled(False)
        torch.distributed.init_process_group(
            "nccl" if first.kind == "cuda" else "gloo",
            store=torch.distributed.FileStore(f"/proc/self/fd/{self._store}", size),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
        )
        self._group = torch.distributed.group.WORLD

    def build(self, make: Callable[[str], Any]) -> None:
        self._held = make(self._device)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._held, method)(*arguments)

    def serve(self, channel: Connection) -> None:
        while message := channel.recv_bytes():
            try:
                method, *arguments = pickle.loads(message)
                answer = pack(method(self, *arguments))
            except Exception as error:
                answer = pack(Fault.of(error))
            sys.stdout.flush()
            channel.send_bytes(answer)

    def report(self, probe: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            while probe.recv_bytes():
                frame = sys._current_frames()[threading.main_thread().ident or 0]
                collectives = self._group._get_sequence_number_for_group() if self._group else 0
                probe.send(Whereabouts(collectives, f"at {frame.f_code.co_filename}:{frame.f_lineno}"))


def main(parent: int, channel: int, probe: int, store: int) -> None:
    # The kernel does this itself, so it works on a rank that is stuck in native code, and after a SIGKILL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() == parent:
        worker = Worker(store)
        threading.Thread(target=worker.report, args=[Connection(probe)], daemon=True).start()
        with contextlib.suppress(EOFError, OSError):
            worker.serve(Connection(channel))
