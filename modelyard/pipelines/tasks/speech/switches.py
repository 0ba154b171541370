"""Finds where the speech in a window switches language.

The decoder names the language of each phrase from that phrase's share of the window's states, which costs little. It is
then often unsure, since the states hold something of the whole window. Such a phrase is encoded by itself.
"""

from collections.abc import Awaitable, Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelyard.pipelines.tasks.speech.attempts import Probe, Writer
from modelyard.preprocessors.audio import FRAME, Window

SURE = 0.8  # the probability of a language

_LEAST_CHANCE = 0.01  # no phrase rules a language out
_SWITCH = 2.2  # in nats. There and back, it takes a phrase that is `SURE`
_CLEAR_PAUSE = 30  # frames. At a shorter one a switch costs more, up to twice as much
_EDGE = 0.9 * _SWITCH  # less, so that silence at an edge stays with the speech beside it


class Encoded(NamedTuple):
    window: Window
    states: Any
    probe: Probe


class Phrases:
    """The phrases of a window, and the language that each seems to be in."""

    def __init__(self, whole: Encoded, writer: Writer) -> None:
        self._whole, self._phrases = whole, whole.window.phrases()
        self._starts = starts = [(phrase.offset - whole.window.offset) // FRAME for phrase in self._phrases]
        frames = list(map(range, starts, [*starts[1:], len(whole.window.samples) // FRAME]))
        probes = writer.probe_parts(whole.states, frames) if len(frames) > 1 else [whole.probe]
        self._sure = [probe if probe.probability >= SURE else None for probe in probes]

    @property
    def seem_mixed(self) -> bool:
        return any(probe and probe.language != self._whole.probe.language for probe in self._sure)

    async def by_language(self, encode: Callable[[Window], Awaitable[Encoded]], before: str | None) -> list[Encoded]:
        """The window, in parts of one language each. `before` is the language that was spoken up to it."""
        whole = self._whole
        if len(self._phrases) == 1:
            return [whole]
        evidence = np.zeros((len(self._phrases), len(whole.probe.chances)))
        for place, (phrase, probe) in enumerate(zip(self._phrases, self._sure, strict=True)):
            if probe:
                evidence[place] = _evidence(probe)
            elif not self._is_enclosed(place) and phrase.sounding().any() and not phrase.is_steady():
                alone = (await encode(phrase)).probe
                evidence[place] = _evidence(alone) * (1 - alone.no_speech)

        # Any other language counts as a switch at an edge too, so that a phrase there needs the same evidence.
        codes, usual = list(whole.probe.chances), whole.probe.language
        evidence[0] -= _EDGE * ~np.isin(codes, [usual, before or usual])
        evidence[-1] -= _EDGE * ~np.isin(codes, [usual])
        lulls = np.array([whole.window.lull(start) for start in self._starts[1:]])
        path = likeliest_path(evidence, _SWITCH * (2 - np.minimum(lulls / _CLEAR_PAUSE, 1)))
        runs = [next(run)[1] for _, run in groupby(zip(path, self._phrases, strict=True), lambda pair: pair[0])]
        if len(runs) == 1:
            return [whole]
        cuts = [phrase.offset - whole.window.offset for phrase in runs]
        return [await encode(part) for part in map(whole.window.part, cuts, [*cuts[1:], None])]

    def _is_enclosed(self, place: int) -> bool:
        """Whether the phrases on both sides of one are surely in the same language."""
        before, _, after = [None, *self._sure, None][place : place + 3]
        return bool(before and after and before.language == after.language)


def likeliest_path(evidence: NDArray[np.float64], costs: NDArray[np.float64]) -> Sequence[int]:
    """Viterbi's path through [phrases, languages] of log-probabilities, with the cost of a switch after each phrase."""
    languages, totals, sources = np.arange(evidence.shape[1]), evidence[0], []
    for row, cost in zip(evidence[1:], costs, strict=True):
        sources.append(np.where(totals >= totals.max() - cost, languages, totals.argmax()))
        totals = np.maximum(totals, totals.max() - cost) + row
    path = [int(totals.argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return path[::-1]


def _evidence(probe: Probe) -> NDArray[np.float64]:
    return np.log(np.maximum(list(probe.chances.values()), _LEAST_CHANCE))
