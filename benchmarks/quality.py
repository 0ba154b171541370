"""How near a generating engine stays to transformers, and to itself."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks import generators as g
from benchmarks import metrics
from benchmarks.harness import Engine, Worker, log
from benchmarks.races import Arguments, Race
from benchmarks.remembered import remembered
from benchmarks.report import Target

WINDOWS, WINDOW_TOKENS = 4, 512
ROW_TOKENS = (7, 19, 38)  # odd lengths, which end in different tiles and blocks


def divergences(
    engines: Sequence[Engine], workers: Mapping[str, Worker], model: str, text: list[int], ask: Callable[..., Any]
) -> dict[str, float]:
    """The KL of each engine of 8 bits or fewer. A portable graph's is the worse of two ways to read a window."""
    windows = [text[start : start + WINDOW_TOKENS] for start in range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS)]
    rounded = [engine for engine in engines if engine.name in workers and g.bits(engine) <= 8]
    expected = [metrics.log_softmax(ask("logits", window)) for window in windows if rounded]

    def measure(name: str, method: str) -> float:
        log(f"KL of {name}")
        actual = (metrics.log_softmax(workers[name].call(method, window).value) for window in windows)
        return statistics.fmean(map(metrics.kl_divergence, expected, actual))

    return {
        engine.name: max(
            remembered(engine, model, ("KL", windows), partial(measure, engine.name, method))
            for method in (("logits", "logits_in_steps") if engine in g.PORTABLE else ("logits",))
        )
        for engine in rounded
    }


def matches(race: Race, rounds: Sequence[Arguments], ask: Callable[..., Any]) -> dict[str, list[bool]]:
    """For each engine, whether each of its completions is transformers'."""
    expected = [ask("generate", *arguments) for arguments in rounds]
    return {
        name: [
            a == b
            for ours, theirs in zip(replies, expected, strict=False)
            for a, b in zip(ours.value, theirs, strict=True)
        ]
        for name, replies in race.replies.items()
    }


def same_bits(workers: Mapping[str, Worker], text: list[int]) -> Iterator[Target]:
    rows = [text[length : 2 * length] for length in ROW_TOKENS]
    for precision, engine in g.OURS.items():
        if engine.name in workers:
            differing = workers[engine.name].call("differing_logits", rows).value
            yield Target(f"{precision}: logits that differ in a batch or in steps", differing, "at most", 0, "{:,}")
