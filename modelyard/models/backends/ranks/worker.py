"""What runs in a rank's process."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from modelyard.errors import require
from modelyard.models.backends.ranks.messages import Fault, Whereabouts, pack, receive
from modelyard.runtime.devices import Device

_PR_SET_PDEATHSIG = 1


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

    def serve(self, channel: socket.socket) -> None:
        while channel.recv(1, socket.MSG_PEEK):
            try:
                method, *arguments = receive(channel)
                answer = pack(method(self, *arguments))
            except Exception as error:
                answer = pack(Fault.of(error))
            sys.stdout.flush()
            channel.sendall(answer)

    def report(self, probe: socket.socket) -> None:
        while probe.recv(1):
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            collectives = self._group._get_sequence_number_for_group() if self._group else 0
            probe.sendall(pack(Whereabouts(collectives, f"at {frame.f_code.co_filename}:{frame.f_lineno}")))


def main(parent: int, channel: int, probe: int, store: int) -> None:
    # The kernel does this itself, so it works on a rank that is stuck in native code, and after a SIGKILL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() == parent:
        worker = Worker(store)
        threading.Thread(target=worker.report, args=[socket.socket(fileno=probe)], daemon=True).start()
        with contextlib.suppress(ConnectionError):
            worker.serve(socket.socket(fileno=channel))
