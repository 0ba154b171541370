"""Engines in processes of their own, timed in interleaved rounds."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

PAUSE_SECONDS = 0.3  # thread pools spin after their work ends, Intel's OpenMP for 0.2 s
MOST_STOLEN, MOST_TRIES = 0.04, 3  # of a turn, over all CPUs
ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # an engine's first load compiles the bytecode that its timed starts use
}


@dataclass(frozen=True)
class Engine:
    """A row of a table: `adapter` is "module:Class" under `benchmarks.engines`, built with `options`."""

    name: str
    adapter: str
    options: Mapping[str, str | int] = field(default_factory=dict)

    @property
    def python(self) -> str:
        return sys.executable if self.adapter.startswith("modelyard:") else os.environ["MODELYARD_BENCH_PEERS_PYTHON"]


class Reply(NamedTuple):
    value: Any
    seconds: float  # of the call alone, measured in the worker
    peak_megabytes: float  # of the process, since it started


class Worker:
    """A loaded engine, at the other end of a pipe."""

    def __init__(self, name: str, process: subprocess.Popen[bytes]) -> None:
        self._name = name
        self._process = process

    def call(self, method: str, *arguments: object) -> Reply:
        return Reply(*self.exchange((method, arguments)))

    def exchange(self, request: object) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            sys.exit(f"{self._name} stopped with status {self._process.wait()}")


@dataclass
class Bench:
    """The settings of a run, and the library versions that it has met."""

    rounds: int
    threads: int
    only: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)

    def selects(self, engine: Engine) -> bool:
        return not self.only or engine.name.startswith(self.only)

    @contextmanager
    def start(self, engine: Engine, model: str, **environment: str) -> Iterator[Worker]:
        """Load an engine in a fresh process."""
        command = [engine.python, "-P", "-m", "benchmarks.worker"]
        environment = {**os.environ, **ENVIRONMENT, **environment}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
            worker = Worker(engine.name, process)
            versions = worker.exchange((engine.adapter, {"model": model, "threads": self.threads, **engine.options}))
            self.versions = versions | self.versions  # ours loads first, so ONNX Runtime's version is ours
            yield worker

    @contextmanager
    def start_all(self, engines: Iterable[Engine], model: str) -> Iterator[dict[str, Worker]]:
        """Load the selected engines side by side, by name."""
        with ExitStack() as stack:
            workers = {}
            for engine in filter(self.selects, engines):
                log(f"loading {model} in {engine.name}")
                workers[engine.name] = stack.enter_context(self.start(engine, model))
            yield workers


def race(
    workers: Mapping[str, Worker], method: str, warm_up: tuple[object, ...], rounds: Sequence[tuple[object, ...]]
) -> dict[str, list[Reply]]:
    """Call `method` with each round's arguments. Engines take turns, so a slow spell of the machine hits them all."""
    for worker in workers.values():
        worker.call(method, *warm_up)
    os.sync()  # a model that was just converted would be written out during the rounds

    replies: dict[str, list[Reply]] = {name: [] for name in workers}
    for number, arguments in enumerate(rounds, 1):
        for name, worker in workers.items():
            replies[name].append(reply := _quiet_turn(worker, method, warm_up, arguments))
            log(f"{method}, round {number}: {name} took {reply.seconds:.2f} s")
    return replies


def _quiet_turn(worker: Worker, method: str, warm_up: tuple[object, ...], arguments: tuple[object, ...]) -> Reply:
    """A turn from which a virtual machine's host stole time is retaken. The least disturbed counts, not the best."""
    tries = []
    while len(tries) < MOST_TRIES:
        if tries and worker.call("forget").value:
            worker.call(method, *warm_up)
        time.sleep(PAUSE_SECONDS)
        before = _stolen_seconds()
        reply = worker.call(method, *arguments)
        stolen = _stolen_seconds() - before
        tries.append((stolen / reply.seconds, reply))
        if stolen < 0.015 + MOST_STOLEN * reply.seconds:  # the counter moves in hundredths
            return reply
        log(f"the host stole {stolen:.2f} s of {reply.seconds:.2f} s")
    return min(tries, key=lambda each: each[0])[1]


def _stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def log(message: str) -> None:
    print(message, file=sys.stderr)
