"""Cuts a recording into the windows that a model hears one at a time: at pauses, and around long silences.

The cuts depend on the signal alone, never on what was recognised, so a file's windows can be decoded side by side.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from modelyard.preprocessors.audio.log_mel import RATE, Samples

FRAME = RATE // 50  # samples: the step of the model's timestamps

_AUDIBLE, _NOTHING = -45, -85  # dB of full scale. Between them, sound is what stands out from the noise floor
_STANDS_OUT = 6  # dB
_NEAR_THE_PEAKS = 15  # dB
CLICK, FEW_WORDS = 8, 40  # frames
_SHORTEST_PAUSE, _SHORTEST_PHRASE, _LONGEST_PHRASE = 12, 60, 200  # frames
_LONG_SILENCE, _MARGIN = 100, 25  # frames: an edge that is silent for longer than the one is trimmed to the other


class Window(NamedTuple):
    offset: int  # in samples, from the start of the recording
    samples: Samples

    @property
    def start(self) -> float:
        return self.offset / RATE

    @property
    def end(self) -> float:
        return (self.offset + len(self.samples)) / RATE

    def part(self, start: int, stop: int | None = None) -> "Window":
        return Window(self.offset + start, self.samples[start:stop])

    def sounding(self) -> NDArray[np.bool_]:
        """For each frame, whether it holds more than silence or faint, steady noise."""
        levels = _levels(self.samples, 5)
        heard = levels[levels > _NOTHING]
        floor = np.percentile(heard, 10) if len(heard) else 0
        return levels > min(_AUDIBLE, floor + _STANDS_OUT)

    def is_steady(self) -> bool:
        """Whether its loudness never moves, but for a click: it is a hum or a hiss, where speech rises and falls."""
        levels = _levels(self.samples, 5)
        return bool((levels > np.percentile(levels, 10) + _STANDS_OUT).sum() < CLICK)

    def speech(self) -> NDArray[np.bool_]:
        """The frames that are about as loud as the rest or, as with a quieter speaker, far above their background."""
        levels = _levels(self.samples, 5)
        floor, peaks = np.percentile(levels, [10, 90])
        syllables = levels > _background(levels) + 2 * _STANDS_OUT
        speech: NDArray[np.bool_] = syllables | (levels > max(floor + _STANDS_OUT, peaks - _NEAR_THE_PEAKS))
        return speech

    def speech_remains_until(self, frames: int = FEW_WORDS) -> int:
        """The last frame after which there are still that many frames of speech."""
        loud = np.flatnonzero(self.speech())
        return int(loud[-frames]) if len(loud) >= frames else 0

    def pause(self, earliest: float, latest: float) -> int:
        """The best place for a cut between two fractions of its length: the quietest, and of equals the last."""
        levels = np.maximum(_levels(self.samples, 15), _NOTHING)
        first, last = int(earliest * len(levels)), int(latest * len(levels))
        cost = levels[first:last] - np.linspace(0, _STANDS_OUT / 2, last - first)
        return (first + int(cost.argmin())) * FRAME

    def pauses(self) -> list[range]:
        """The frames of each stretch that is far quieter than the speech, and too long to be part of a word."""
        levels = _levels(self.samples, 5)
        floor, peaks = np.percentile(np.maximum(levels, _NOTHING), [10, 90])
        speech = self.sounding() & (levels > min(floor + _STANDS_OUT, peaks - _NEAR_THE_PEAKS))
        edges = np.flatnonzero(np.diff(speech, prepend=True, append=True)).reshape(-1, 2).tolist()
        return [range(start, stop) for start, stop in edges if stop - start >= _SHORTEST_PAUSE]

    def lull(self, frame: int) -> int:
        """For how many frames around this one it is hardly louder than there."""
        levels = np.maximum(_levels(self.samples, 5), _NOTHING)
        louder = np.flatnonzero(levels > levels[frame] + _STANDS_OUT)
        return int(louder[louder > frame].min(initial=len(levels)) - louder[louder < frame].max(initial=-1)) - 1

    def phrases(self) -> list["Window"]:
        """Parts of a few seconds each, cut at the deepest pauses."""
        if (frames := len(self.samples) // FRAME) <= _LONGEST_PHRASE:
            return [self]
        inner = _levels(self.samples, 15)[_SHORTEST_PHRASE : frames - _SHORTEST_PHRASE]
        cut = (_SHORTEST_PHRASE + int(inner.argmin())) * FRAME
        return [*self.part(0, cut).phrases(), *self.part(cut).phrases()]


def windows(blocks: Iterable[Samples], size: int, *, offset: int = 0, whole_clips: bool = False) -> Iterator[Window]:
    """Windows of at most `size` samples that cover the recording. Those that stand for silence are empty.

    `offset` is the place of its first sample. With `whole_clips`, a recording that fits in one window keeps the silence
    at its edges.
    """
    blocks, rest = iter(blocks), Window(offset, np.zeros(0, np.float32))
    while True:
        parts, count = [rest.samples], len(rest.samples)
        while count <= size and (block := next(blocks, None)) is not None:
            parts.append(block)
            count += len(block)
        rest = Window(rest.offset, np.concatenate(parts))
        window, is_last = rest.part(0, size), count <= size

        sound = np.flatnonzero(window.sounding())
        if not len(sound):
            used = count if is_last else size - _MARGIN * FRAME
        elif whole_clips and is_last and window.offset == offset:
            used = count
            yield window
        elif sound[0] > _LONG_SILENCE:
            used = (int(sound[0]) - _MARGIN) * FRAME
        else:
            used = count if is_last else window.pause(0.7, 0.995)
            last = int(sound[sound * FRAME < used].max(initial=0))
            yield window.part(0, (last + _MARGIN) * FRAME if (last + _LONG_SILENCE) * FRAME < used else used)
        yield window.part(used, used)
        if used == count:
            return
        rest = rest.part(used)


def _background(levels: Samples) -> Samples:
    """The levels without any rise that lasts less than two seconds. A step from one noise floor to another stays."""
    levels = np.maximum(levels, _NOTHING)
    for extreme in (np.min, np.max):
        around = sliding_window_view(np.pad(levels, _LONG_SILENCE // 2, "edge"), _LONG_SILENCE + 1)
        levels = extreme(around, axis=1)
    return levels


def _levels(samples: Samples, span: int) -> Samples:
    """The loudness around each frame, over `span` frames, in dB."""
    power = samples[: len(samples) - len(samples) % FRAME].reshape(-1, FRAME).var(axis=1)
    if len(power):
        power = np.convolve(np.pad(power, span // 2, "reflect"), np.ones(span, np.float32) / span, "valid")
    levels: Samples = 10 * np.log10(power + 1e-12)
    return levels
