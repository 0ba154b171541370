"""Engines, each in a process of its own."""

import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

CONTROL = "-control"
LONGEST_SPIN = 0.5  # seconds; Intel's OpenMP spins for 0.2
ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PYTHONDONTWRITEBYTECODE": "",  # an engine's first load compiles the bytecode that its timed starts use
}
_PACKAGES = {
    "llama_cpp": "llama_cpp_python",
    "llama_server": "gguf",
    "modelyard_live": "modelyard",
    "whisper_cpp": "pywhispercpp",
}


@dataclass(frozen=True)
class Engine:
    """A row of a table: `adapter` is "module:Class" under `benchmarks.engines`, built with `options`."""

    name: str
    adapter: str
    options: Mapping[str, str | int] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def package(self) -> str:
        module = self.adapter.partition(":")[0]
        return _PACKAGES.get(module, module)

    @property
    def python(self) -> str:
        return sys.executable if self.package == "modelyard" else os.environ["MODELYARD_BENCH_PEERS_PYTHON"]

    @property
    def version(self) -> str:
        return _installed(self.python)[self.package]

    def control(self) -> "Engine":
        """A second process of this engine. Whatever tells the two apart is noise."""
        return replace(self, name=self.name + CONTROL)


class Reply(NamedTuple):
    value: Any
    seconds: float  # of the call alone, measured in the worker
    peak_megabytes: float = 0  # of the process, since it started


Turn = Callable[..., Reply]


class Worker:
    """A loaded engine, at the other end of a pipe."""

    def __init__(self, name: str, process: subprocess.Popen[bytes]) -> None:
        self._name = name
        self._process = process

    def call(self, method: str, *arguments: object) -> Reply:
        return Reply(*self.exchange((method, arguments)))

    def turn(self, method: str, *arguments: object) -> Reply:
        """A call that also waits for the engine's threads to stop spinning, since they would slow the next engine."""
        reply = self.call(method, *arguments)
        settle(self._process)
        return reply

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
    speed_only: bool = False
    versions: dict[str, str] = field(default_factory=dict)

    def selects(self, engine: Engine) -> bool:
        return not self.only or engine.name.startswith(self.only)

    @contextmanager
    def start(self, engine: Engine, model: str, **environment: str) -> Iterator[Worker]:
        """Load an engine in a fresh process."""
        self.versions[engine.package] = engine.version
        command = [engine.python, "-P", "-m", "benchmarks.worker"]
        environment = {**os.environ, **ENVIRONMENT, **engine.environment, **environment}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
            worker = Worker(engine.name, process)
            worker.exchange((engine.adapter, {"model": model, "threads": self.threads, **engine.options}))
            yield worker

    @contextmanager
    def start_all(self, engines: Iterable[Engine], model: str) -> Iterator[dict[str, Worker]]:
        """Load the selected engines side by side, by name."""

        def load(engine: Engine) -> tuple[str, Worker]:
            log(f"loading {model} in {engine.name}")
            return engine.name, stack.enter_context(self.start(engine, model))

        with ExitStack() as stack:
            with ThreadPoolExecutor(2) as pool:  # a load keeps about one core busy, and may take gigabytes
                workers = dict(pool.map(load, filter(self.selects, engines)))
            yield workers


def turns(workers: Mapping[str, Worker], method: str) -> dict[str, Turn]:
    return {name: partial(worker.turn, method) for name, worker in workers.items()}


def settle(process: subprocess.Popen[bytes]) -> None:
    """Wait for its threads to stop spinning."""
    deadline = time.monotonic() + LONGEST_SPIN
    while _is_running(process) and time.monotonic() < deadline:
        time.sleep(0.01)


def cache_folder() -> Path:
    return Path(os.environ["MODELYARD_BENCH_CACHE"])


def log(message: str) -> None:
    print(time.strftime("%X"), message, file=sys.stderr)


def _is_running(process: subprocess.Popen[bytes]) -> bool:
    with suppress(OSError):  # a thread may end meanwhile
        return any(") R " in path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/stat"))
    return True


@cache
def _installed(python: str) -> dict[str, str]:
    program = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"
    versions = json.loads(subprocess.check_output([python, "-I", "-c", program]))
    return {name.lower().replace("-", "_"): version for name, version in versions.items()}
