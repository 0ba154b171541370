"""Live recognition: the latest seconds are heard again whenever more audio has come, and words that hold are final.

The window keeps a few final words at its start. The model only adds to those, so a cut neither loses nor doubles one.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modelyard.pipelines.tasks.speech.listener import limited
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.segments import Segment
from modelyard.pipelines.tasks.speech.sentences import Heard, segment_of_words, sentences_of, text_of
from modelyard.preprocessors.audio import FRAME, RATE, Recording, Window
from modelyard.preprocessors.audio.backlog import Backlog
from modelyard.preprocessors.audio.windows import CLICK, FEW_WORDS

# In seconds:
STEP = 1  # of new audio, for each hearing
_WHOLE = 0.4  # after a word that two hearings agree on, or it may be the start of a longer one
_SETTLED = 2.5  # after a word that is final even though they do not agree
_PAUSE = 1.5  # after the last word, at which the window starts afresh
_WORDLESS = 5  # that are kept of sound in which no word was found
_MARGIN = 0.5  # of silence before speech


class Hearer:
    """What live recognition needs of a model. One that learns from the words serves one recording."""

    size: int
    """The most samples that it hears at once."""

    context: float
    """The most seconds of final words that it is worth hearing again."""

    language: str | None = None

    is_sure = True
    """Whether the last hearing was enough for any word to be final."""

    def words_after(self, window: Window, final: Sequence[Heard]) -> list[Heard]:
        """The words that follow `final`, with which the window begins."""
        raise NotImplementedError

    def has_room(self, final: Sequence[Heard]) -> bool:
        """Whether more words can follow these in one window."""
        return True

    def breaks_after(self, word: Heard) -> bool:
        """Whether the speech that follows is better heard by itself."""
        return False

    def keep(self, words: Sequence[Heard]) -> None:
        """Learn that these are final."""

    def pass_over(self, words: Sequence[Heard]) -> None:
        """Learn that these have left the window."""


class Live:
    def __init__(self, hearer: Hearer, options: SpeechOptions) -> None:
        self._hearer, self._options = hearer, options
        self._window = Window(0, np.zeros(0, np.float32))
        self._final: list[Heard] = []  # those in the window
        self._pending: list[Heard] = []
        self._open: list[Heard] = []  # final, and in no segment yet
        self._reached = 0.0  # the end of the last final word
        self._text = ""
        self._segments: list[Segment] = []

    def chunks(self, recording: Recording) -> Iterator[dict[str, Any]]:
        """A hearing takes all the audio that has come and fits, so a slow machine takes fewer and longer steps."""
        self._window = self._window._replace(offset=recording.offset)
        with contextlib.closing(Backlog(limited(recording, self._options.max_duration))) as backlog:
            ended = False
            while not ended:
                known, count, (offset, before) = len(self._text), len(self._segments), self._window
                samples, ended = backlog.take(STEP * RATE, self._hearer.size - len(before))
                self._window = Window(offset, np.concatenate([before, samples]))
                if ended:
                    self._finish()
                else:
                    self._step()
                pending = text_of(self._pending)
                chunk = {
                    "delta": self._text[known:],
                    "pending": pending if self._text else pending.lstrip(),
                    "text": self._text,
                    "position": self._window.end,
                    "language": self._hearer.language,
                    "segments": self._segments[count:],
                    "duration": None,
                }
                whole = ended and not backlog.error
                yield chunk | {"segments": self._segments, "duration": self._window.end} if whole else chunk
            if backlog.error:
                raise backlog.error

    def _step(self) -> None:
        words, end = self._hear(), self._window.end
        full = len(self._window.samples) > self._hearer.size - STEP * RATE
        agreed = _agreeing(self._pending, words)
        count = sum(word.end <= end - (_WHOLE if place < agreed else _SETTLED) for place, word in enumerate(words))
        count *= full or self._hearer.is_sure
        self._settle(words[:count])
        self._pending = words[count:]

        if not words and not self._final:
            self._cut(end - _WORDLESS)
        elif not words and end - self._reached > _PAUSE:
            self._start_afresh()
        elif self._final and self._reached - self._window.start > self._hearer.context:
            self._cut(self._best_cut())
        if self._final and (self._hearer.breaks_after(self._final[-1]) or not self._hearer.has_room(self._final)):
            self._start_afresh()
        if len(self._window.samples) > self._hearer.size - STEP * RATE:  # whatever was heard, there must be room
            self._start_afresh()
            self._cut(end - self._hearer.size / RATE + STEP)

    def _finish(self) -> None:
        """Nothing more will come. A model may stop before the speech does, and then the rest is heard again."""
        self._pending, much_remains = [], True
        while True:
            start, reached = self._window.start, self._reached
            self._settle(self._hear())
            if not self._final or not self._speech_follows(CLICK):
                break
            much_remains &= self._speech_follows(FEW_WORDS)  # after a cut, the same noise may stand out more
            if much_remains:
                self._start_afresh()
            else:  # a last word, or a cough, of which alone a model would make words
                self._cut(self._best_cut())
                if self._reached == reached or not self._hearer.has_room(self._final):
                    break
            if (self._window.start, self._reached) == (start, reached):
                break
        self._start_afresh()

    def _speech_follows(self, frames: int) -> bool:
        """Whether there is that much of it after the last final word."""
        return self._window.start + self._window.speech_remains_until(frames) * FRAME / RATE > self._reached

    def _hear(self) -> list[Heard]:
        if not self._final:
            sound = np.flatnonzero(self._window.sounding())
            self._cut((self._window.start + sound[0] * FRAME / RATE if len(sound) else self._window.end) - _MARGIN)
            if not len(sound):
                return []
        words, reached = [], self._reached
        for word in self._hearer.words_after(self._window, self._final):
            start, reached = max(word.start, reached), max(word.end, reached)
            words.append(word._replace(start=start, end=reached))
        return words

    def _settle(self, words: list[Heard]) -> None:
        if not words:
            return
        self._hearer.keep(words)
        self._final += words
        self._reached = words[-1].end
        self._text += text_of(words) if self._text else text_of(words).lstrip()
        *closed, self._open = sentences_of(self._open + words)
        self._close(closed)

    def _close(self, sentences: list[list[Heard]]) -> None:
        timed = self._options.timestamps == "word"
        self._segments += [segment_of_words(words, timed=timed) for words in sentences if words]

    def _best_cut(self) -> float:
        """Before a final word, with some left after it: at a sentence's start if there is one, or the longest gap."""
        earliest, latest = (self._reached - share * self._hearer.context for share in (0.75, 0.25))
        pairs = [pair for pair in zip(self._final, self._final[1:], strict=False) if pair[1].start >= earliest]
        if not pairs:
            return self._final[-1].start
        pairs = [pair for pair in pairs if pair[1].start <= latest] or pairs[:1]
        before, after = max(pairs, key=lambda pair: (pair[0].ends_sentence, pair[1].start - pair[0].end))
        return max((before.end + after.start) / 2, after.start - _MARGIN)

    def _start_afresh(self) -> None:
        """Leave all the final words behind. A word's end is not exact, so the cut is at the quietest place near it."""
        self._close([self._open])
        self._open = []
        if self._final:
            self._hearer.pass_over(self._final)
            self._final = []
            self._cut(self._reached)
            near = self._window.part(0, round(2 * _MARGIN * RATE))
            quietest = near.start + (near.pause(0, 0.6) / RATE if len(near.samples) > 10 * FRAME else 0)
            self._cut(min([quietest, *(word.start for word in self._pending)]))

    def _cut(self, time: float) -> None:
        place = round(time * RATE) - self._window.offset
        self._window = self._window.part(min(max(place, 0), len(self._window.samples)))
        gone = sum(word.start < time for word in self._final)
        self._hearer.pass_over(self._final[:gone])
        del self._final[:gone]


def _agreeing(earlier: Sequence[Heard], later: Sequence[Heard]) -> int:
    """How many words two hearings begin with, whatever their case and punctuation."""
    plain = ([re.sub(r"\W", "", word.text).casefold() for word in words] for words in (earlier, later))
    return [*(a == b for a, b in zip(*plain, strict=False)), False].index(False)
