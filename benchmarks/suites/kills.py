"""A rank, an actor or a node is killed during a run over a file. Nothing is timed."""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import data, nodes
from benchmarks.harness import Bench, Engine, log
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.encoders import MINILM

ROUNDS = 1
GPT2 = "distilbert/distilgpt2"
BAD_EVERY = 50  # such a row is not JSON, or is one that the pipeline refuses
BAD_ROWS = ("{broken", '{"no": "text"}')
MOST_RUNS = 3


class Job(NamedTuple):
    arguments: list[str]
    rows: int
    key: str  # of a result, to compare


GENERATING = Job(["text-generation", "-m", GPT2, "-s", "max_new_tokens=8", "-s", "world_size=2"], 200, "token_ids")
EMBEDDING = Job(["sentence-embedding", "-m", MINILM], 2500, "text_embedding")


class Run:
    """One output file, and the commands that write it."""

    def __init__(self, job: Job, source: Path, output: Path) -> None:
        self._job, self._output = job, output
        files = ["-i", str(source), "-o", str(output)]
        self.command = [sys.executable, "-m", "modelyard", "run", *job.arguments, "-s", "device=cpu", *files]
        self.on_ray = [*self.command, "--ray", nodes.ADDRESS]
        self.killed_at = 0

    def records(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self._output.read_bytes().split(b"\n")[:-1]))

    def interrupt(self, process: subprocess.Popen[Any], kill: Callable[[], object]) -> None:
        """Kill something once a tenth of the rows are written, and wait for the command to end."""
        while self._written() < self._job.rows // 10 and process.poll() is None:
            time.sleep(0.05)
        kill()
        self.killed_at = self._written()
        if not 0 < self.killed_at < self._job.rows:
            raise SystemExit(f"The kill came at row {self.killed_at} of {self._job.rows}, and not during the run")
        process.wait()

    def resume(self, start: Callable[[], subprocess.Popen[Any]]) -> int:
        """Run the command until it has nothing left to do. Returns how often that was."""
        for count in range(MOST_RUNS):
            if len(records := self.records()) == self._job.rows and not any("retry" in each for each in records):
                return count
            start().wait()
        return MOST_RUNS

    def _written(self) -> int:
        return self._output.read_bytes().count(b"\n") if self._output.exists() else 0


def kill_one(processes: Iterable[psutil.Process], name: str) -> None:
    next(process for process in processes if name in " ".join(process.cmdline())).kill()


def a_rank(run: Run) -> int:
    process = subprocess.Popen(run.command)
    run.interrupt(process, lambda: kill_one(psutil.Process(process.pid).children(), "backends.ranks"))
    return run.resume(lambda: subprocess.Popen(run.command))


def an_actor(run: Run) -> int:
    with nodes.cluster() as (head, other):
        run.interrupt(head.start(run.on_ray), lambda: kill_one(other.processes(), "ray::PipelineActor"))
        return run.resume(lambda: head.start(run.on_ray))


def a_node(run: Run) -> int:
    with nodes.cluster() as (head, other):
        run.interrupt(head.start(run.on_ray), other.lose)
        return run.resume(lambda: head.start(run.on_ray))


def the_head(run: Run) -> int:
    with nodes.cluster() as (head, _):
        run.interrupt(head.start(run.on_ray), head.lose)
    with nodes.cluster() as (_, other):
        return run.resume(lambda: other.start(run.on_ray))


KILLS = {
    "rank": (GENERATING, a_rank),
    "actor": (EMBEDDING, an_actor),
    "node": (EMBEDDING, a_node),
    "head": (EMBEDDING, the_head),
}
ENGINES = [Engine(name, "") for name in KILLS]  # no adapter runs them


def run(bench: Bench) -> Report:
    names = [engine.name for engine in filter(bench.selects, ENGINES)]
    if names != ["rank"] and (obstacle := nodes.obstacle()):
        raise SystemExit(f"{obstacle}\nWithout them, only `--only rank` can run.")
    table = Table(
        f"`modelyard run` over STS-B sentences, with one bad row in {BAD_EVERY}. The rank is one of two that run "
        f"{GPT2}. The rest run {MINILM} on two Ray nodes, and the command is on the head. A good row counts if it "
        "has one line, in its place, with the result of an undisturbed run.",
        dict.fromkeys(("Killed at row", "Resumed", "Good rows", "There once", "Other lines"), ","),
        corner="Killed",
    )
    targets = []
    with tempfile.TemporaryDirectory() as folder:
        expected: dict[str, list[dict[str, Any]]] = {}
        for name in names:
            job, scenario = KILLS[name]
            source = write_rows(Path(folder, f"{job.key}.jsonl"), job.rows)
            if job.key not in expected:
                subprocess.run((calm := Run(job, source, Path(folder, f"{job.key}.out"))).command, check=False)
                expected[job.key] = calm.records()
            totals: Counter[str] = Counter()
            for number in range(bench.rounds):
                log(f"killing the {name}")
                killed = Run(job, source, Path(folder, f"{name}-{number}.out"))
                totals["Resumed"] += scenario(killed)
                totals.update(compare(killed.records(), expected[job.key], job))
            table.rows[name] = {"Killed at row": killed.killed_at, **totals}
            wrong = totals["Good rows"] - totals["There once"] + totals["Other lines"]
            targets.append(Target(f"Rows lost, doubled or changed: {name}", wrong, "at most", 0, "{:,}"))
    bench.versions |= {"ray": version("ray"), "torch": version("torch")}
    return Report([table, verdicts(targets)])


def write_rows(path: Path, count: int) -> Path:
    texts = data.spread(data.sentences_of(data.stsb()), count)
    lines = (
        json.dumps(text) if number % BAD_EVERY else BAD_ROWS[number // BAD_EVERY % 2]
        for number, text in enumerate(texts)
    )
    path.write_text("\n".join(lines), "utf-8")
    return path


def compare(found: list[dict[str, Any]], expected: list[dict[str, Any]], job: Job) -> dict[str, int]:
    """`Other lines` are those that are neither such a good row nor a bad row's own error."""
    counts = Counter(record["index"] for record in found)
    placed = [(ours, calm) for ours, calm in zip(found, expected, strict=False) if counts[calm["index"]] == 1]
    good = sum(same_result(ours, calm, job.key) for ours, calm in placed)
    bad = sum(ours == calm for ours, calm in placed if "error" in calm)
    wanted = sum(bool(number % BAD_EVERY) for number in range(job.rows))
    return {"Good rows": wanted, "There once": good, "Other lines": len(found) - good - bad}


def same_result(ours: dict[str, Any], calm: dict[str, Any], key: str) -> bool:
    if "result" not in ours or "result" not in calm or ours["index"] != calm["index"]:
        return False
    first, second = ours["result"][key], calm["result"][key]
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=1e-5)
