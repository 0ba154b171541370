"""Interleaved rounds: engines take turns at the same work, so that a slow spell of the machine hits them all."""

import os
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import CONTROL, Reply, Turn, log
from benchmarks.ratios import Comparison, Ratio

MOST_STOLEN, MOST_TRIES = 0.1, 2  # of a turn, over all CPUs
MARGIN = 0.3  # how far behind a peer may be after one round; after n rounds, an nth of it

Arguments = tuple[object, ...]


@dataclass(frozen=True)
class Race:
    replies: Mapping[str, list[Reply]]  # an engine that left early has fewer

    @property
    def rounds(self) -> int:
        return max(map(len, self.replies.values()), default=0)

    @property
    def control(self) -> Ratio | None:
        pairs = ((name, name + CONTROL) for name in self.replies if name + CONTROL in self.replies)
        return next((self.ratio(*pair) for pair in pairs), None)

    def finished(self, name: str) -> bool:
        return name in self.replies and len(self.replies[name]) == self.rounds

    def speed(self, name: str, work: float | Sequence[float]) -> float:
        """Work a second in the median round. `work` is the same in every round, or is given for each."""
        amounts = work if isinstance(work, Sequence) else [work] * self.rounds
        return statistics.median(n / reply.seconds for n, reply in zip(amounts, self.replies[name], strict=False))

    def ratio(self, name: str, other: str) -> Ratio:
        """How many times as fast as `other` the engine `name` was."""
        pairs = zip(self.replies[name], self.replies[other], strict=False)
        return Ratio.of(theirs.seconds / ours.seconds for ours, theirs in pairs)

    def compare(self, name: str, rivals: Iterable[str]) -> Comparison | None:
        """With the rival over which its ratio is least. None if either side was left out."""
        if name not in self.replies:
            return None
        comparisons = [Comparison(self.ratio(name, each), self.control, each) for each in filter(self.finished, rivals)]
        return min(comparisons, key=lambda each: each.ratio.median, default=None)

    def contenders(self, peers: Iterable[str]) -> set[str]:
        """Those of the peers that came near the fastest of them in some round, and so may yet be the fastest."""
        seconds = {name: [reply.seconds for reply in self.replies[name]] for name in filter(self.finished, peers)}
        limits = [min(times) * (1 + MARGIN / self.rounds) for times in zip(*seconds.values(), strict=True)]
        return {
            name for name, times in seconds.items() if any(t <= most for t, most in zip(times, limits, strict=True))
        }


def race(
    turns: Mapping[str, Turn],
    warm_up: Arguments | None,
    rounds: Sequence[Arguments],
    screened: Collection[str] = (),
    classes: Collection[Collection[str]] = (),
) -> Race:
    """Give each engine a turn with each round's arguments.

    One that is `screened` stays after a round only while it may be the fastest in one of the `classes`.
    """
    for turn in () if warm_up is None else turns.values():
        turn(*warm_up)
    os.sync()  # a model that was just converted would be written out during the rounds

    result, running = Race({name: [] for name in turns}), list(turns)
    for number, arguments in enumerate(rounds):
        for name in order(running, number):
            result.replies[name].append(reply := _quiet_turn(turns[name], arguments))
            log(f"round {number + 1}: {name} took {reply.seconds:.2f} s")
        contenders = {name for peers in classes for name in result.contenders(peers)}
        running = [name for name in running if name in contenders or name not in screened]
    return result


def order(names: list[str], number: int) -> list[str]:
    """Each round starts with another engine, and every second one runs backwards."""
    first = number % max(len(names), 1)
    rotated = names[first:] + names[:first]
    return rotated[:1] + rotated[:0:-1] if number % 2 else rotated


def _quiet_turn(turn: Turn, arguments: Arguments) -> Reply:
    """A turn from which a virtual machine's host stole time is retaken. The least disturbed counts, not the best."""
    tries = []
    while len(tries) < MOST_TRIES:
        before = _stolen_seconds()
        reply = turn(*arguments)
        stolen = _stolen_seconds() - before
        tries.append((stolen / reply.seconds, reply))
        if stolen < 0.015 + MOST_STOLEN * reply.seconds:  # the counter moves in hundredths
            return reply
        log(f"the host stole {stolen:.2f} s of {reply.seconds:.2f} s")
    return min(tries, key=lambda each: each[0])[1]


def _stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")
