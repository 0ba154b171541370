"""MiniLM over a Ray data set: two actors with a core each, against one."""

import time
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from typing import Any

from benchmarks import data
from benchmarks.harness import CONTROL, Bench, Engine, Reply
from benchmarks.races import race
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.encoders import MINILM, SENTENCES

ROUNDS = 5
ACTORS = {"one-actor": 1, "two-actors": 2, f"one-actor{CONTROL}": 1}
ENGINES = [Engine(name, "") for name in ACTORS]  # Ray has processes of its own, so no adapter runs them
CONFIG = {"task": "sentence-embedding", "model": MINILM, "device": "cpu"}
ROWS_PER_ACTOR, ROWS_PER_BLOCK = 3200, 64
TIMED_FROM, TIMED_TO = 0.25, 0.9  # shares of the rows; before, actors are starting, and after, one may have finished


def run(bench: Bench) -> Report:
    from modelyard.integrations.ray import start_local

    table = Table(
        f"{MINILM} through `map_pipeline` on a local Ray, with one thread and {ROWS_PER_ACTOR:,} STS-B sentences for "
        f"each actor. The clock runs while the results from {TIMED_FROM:.0%} to {TIMED_TO:.0%} arrive.",
        {SENTENCES: ".0f"},
        corner="Actors",
    )
    sentences = list(islice(cycle(data.sentences_of(data.stsb())), ROWS_PER_ACTOR))
    turns = {engine.name: partial(steady_turn, ACTORS[engine.name]) for engine in filter(bench.selects, ENGINES)}
    with start_local(num_cpus=max(ACTORS.values())):
        result = race(turns, None, [(sentences,)] * bench.rounds)
    table.put_speeds(SENTENCES, result, ROWS_PER_ACTOR)
    bench.versions["ray"] = version("ray")
    gain = result.compare("two-actors", ["one-actor"])
    return Report([table, verdicts([Target("Two one-core actors", gain, "at least", 1.7)])])


def steady_turn(actors: int, sentences: list[str]) -> Reply:
    """The time that the sentences take at the steady rate."""
    return Reply(None, len(sentences) / steady_rate(dataset_of(sentences, actors), actors))


def dataset_of(sentences: list[str], copies: int) -> Any:
    """Each block comes `copies` times running, so the timed part holds the same mix of sentences for any number."""
    import pyarrow as pa
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    table = pa.table({"text": sentences})
    starts = range(0, len(sentences), ROWS_PER_BLOCK)
    return ray.data.from_blocks([table.slice(start, ROWS_PER_BLOCK) for start in starts for _ in range(copies)])


def steady_rate(dataset: Any, actors: int) -> float:
    from modelyard.integrations.ray import map_pipeline

    job = map_pipeline(dataset, CONFIG, input_column="text", actors=actors, num_cpus=1)
    done, arrivals = 0, []
    for batch in job.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if batch["result"].null_count:
            raise SystemExit(f"A row failed: {batch['error'].drop_null()[0]}")
        done += len(batch)
        arrivals.append((done, time.perf_counter()))
    if done != dataset.count():
        raise SystemExit(f"{done} results came for {dataset.count()} rows")
    (first, start), *_, (last, end) = (each for each in arrivals if TIMED_FROM <= each[0] / done <= TIMED_TO)
    return (last - first) / (end - start)
