"""Starts the ranks, calls them together, and stops them."""

import contextlib
import math
import os
import pickle
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from modelyard.errors import ConfigError, DeviceError, InputError, ModelyardError, PipelineError, warn
from modelyard.models.backends.ranks.process import TIMEOUT_VARIABLE, RankProcess, exchange, unwrap
from modelyard.models.backends.ranks.worker import Worker, pack
from modelyard.runtime.devices import CPU, Device, parse_device
from modelyard.runtime.process import Owner
from modelyard.runtime.resources import default_threads

CALL_SECONDS = 120
START_SECONDS = 600
LONGEST_SECONDS = 86_400


class Ranks:
    """Holds one object in each of `size` processes, and calls a method of them all at once.

    `make(device)` builds that object, in a rank whose default process group is ready. It is pickled, so it must be
    importable from `sys.path` or `paths`. Whatever puts the ranks out of step stops them, and the next call starts new
    ones.
    """

    def __init__(
        self,
        make: Callable[[str], Any],
        size: int,
        *,
        device: str | None = None,
        threads: int | None = None,
        timeout: float = CALL_SECONDS,
        paths: Sequence[str] = (),
    ) -> None:
        if sys.platform != "linux":
            raise DeviceError("Ranks run on Linux only. Use world_size=1.")
        self.size = size
        self._device = parse_device(device)
        self._timeout = _seconds(os.environ.get(TIMEOUT_VARIABLE) or timeout)
        self._build = _packed((Worker.build, make), ConfigError)
        self._environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [*sys.path, *paths])),
            "OMP_NUM_THREADS": str(threads or max(1, default_threads() // size)),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": str(size),
        }
        self._processes: list[RankProcess] = []
        self._posted: deque[bytes] = deque()
        self._lock = threading.Lock()
        self._owner = Owner()
        self._closed = False
        weakref.finalize(self, _stop, self._processes, self._owner)
        self._start()

    @property
    def device(self) -> str:
        """Rank 0's. The other ranks take the GPUs after it."""
        return str(self._device)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's result, in order."""
        self._owner.check()
        message = _packed((Worker.call, method, *arguments), InputError)
        with self._lock:
            self._deliver_posted()
            if not self._processes:
                self._start()
            return self._exchange(message, self._timeout)

    def post(self, method: str, *arguments: Any) -> None:
        """A call for finalisers, which may run within another: if the ranks are busy, it goes before their next one."""
        self._posted.append(pack((Worker.call, method, *arguments)))
        if self._owner.here and self._lock.acquire(blocking=False):
            try:
                self._deliver_posted()
            finally:
                self._lock.release()

    def close(self) -> None:
        """Stop the ranks at once. A call under way in another thread raises."""
        self._closed = True
        _stop(self._processes, self._owner)

    def _start(self) -> None:
        timeout = max(self._timeout, START_SECONDS)
        # The ranks find each other through a file that has no name: nobody else can reach it, and nothing is left.
        with self._stopping_on_error(), tempfile.TemporaryFile() as store:
            for rank in range(self.size):
                environment = {**self._environment, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                self._processes.append(RankProcess(rank, environment, store.fileno(), self._timeout))
            gpus, *_ = self._exchange(pack((Worker.count_gpus,)), timeout)
            self._device = place(self._device, self.size, gpus)
            self._exchange(pack((Worker.join, self._device, 2 * timeout)), timeout)
            self._exchange(self._build, timeout)

    def _exchange(self, message: bytes, timeout: float) -> list[Any]:
        with self._stopping_on_error():
            processes = list(self._processes)
            self._check_open()
            answers = exchange(processes, message, timeout)
        return unwrap(answers)

    def _deliver_posted(self) -> None:
        while self._posted and self._processes:
            try:
                self._exchange(self._posted.popleft(), self._timeout)
            except ModelyardError as error:
                warn(f"While cleaning up: {error}")
        if not self._processes:
            self._posted.clear()

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        self._check_open()
        try:
            yield
        except BaseException:
            _stop(self._processes, self._owner)
            self._check_open()
            raise

    def _check_open(self) -> None:
        if self._closed:
            raise PipelineError("This pipeline is closed.") from None


def place(asked: Device | None, size: int, gpus: int) -> Device:
    """Rank 0's device. Every rank needs a GPU of its own, and only `auto` may fall back."""
    if asked == CPU or (asked is None and not gpus):
        return CPU
    first = asked or Device("cuda")
    if first.number + size <= gpus:
        return first
    problem = f"{size} ranks from {first} need {first.number + size} GPUs, and torch sees {gpus}."
    if asked:
        raise DeviceError(f"{problem} Lower world_size, or use device='cpu'.")
    warn(f"Running on the CPU: {problem}")
    return CPU


def _stop(processes: list[RankProcess], owner: Owner) -> None:
    if owner.here:  # a forked child leaves its parent's ranks alone
        for process in list(processes):
            process.kill()
        processes.clear()


def _packed(message: Any, error: type[ModelyardError]) -> bytes:
    try:
        return pack(message)
    except (pickle.PicklingError, TypeError, AttributeError) as cause:
        raise error(f"What is sent to the ranks must be picklable: {cause}") from cause


def _seconds(value: str | float) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= LONGEST_SECONDS:
        raise ConfigError(f"{TIMEOUT_VARIABLE} or rank_timeout is {value!r}. Give seconds, up to {LONGEST_SECONDS:,}.")
    return seconds
