"""Whisper for live audio. The final words are given as the start of its text, so that it writes only what follows."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelyard.errors import warn
from modelyard.graphs.graph import Array
from modelyard.pipelines.batching import Job
from modelyard.pipelines.tasks.speech.attempts import Attempt, Probe, Writer
from modelyard.pipelines.tasks.speech.listener import Context
from modelyard.pipelines.tasks.speech.live import Hearer
from modelyard.pipelines.tasks.speech.segments import Spoken, align, seconds_at, split_words
from modelyard.pipelines.tasks.speech.sentences import Heard
from modelyard.pipelines.tasks.speech.switches import SURE
from modelyard.preprocessors.audio import FRAME, RATE, LogMel, Window
from modelyard.preprocessors.audio.languages import LANGUAGES

_TELLS_LANGUAGE, _MUST_TELL = 3 * RATE, 6 * RATE  # samples
_PLAINLY, _PLAIN_HEARINGS = (
    0.9,
    3,
)  # another language's probability, and the hearings in a row, for a warning
_NEAR_PADDING, _PADDING_STEP = 50, 16  # frames
_LONG_STEP = 8  # seconds with no final word, which only a machine that is behind has
_OMISSION = 100  # frames


class WhisperHearer(Hearer):
    context = 8.0

    def __init__(self, writer: Writer, log_mel: LogMel, name: str) -> None:
        self._writer, self._timed = (
            dataclasses.replace(writer, options=writer.options.model_copy(update={"timestamps": timestamps}))
            for timestamps in (False, True)
        )
        self._log_mel, self._options, self._context, self._name = log_mel, writer.options, Context(writer), name
        self._foreign = 0  # hearings in a row that were plainly in another language
        self.size = log_mel.chunk_length * RATE
        self.language = writer.options.language if writer.controls.languages else "en"

    def words_after(self, window: Window, final: Sequence[Heard]) -> list[Heard]:
        said = [token for word in final for token in word.tokens]
        behind = window.end - (final[-1].end if final else window.start) > _LONG_STEP
        hear = functools.partial(self._hear, said=said, behind=behind)
        words: list[Heard] = Job(self._writer.model.engine, hear, [window]).finish()
        return _before_omission(words, final, window) if behind else words

    def has_room(self, final: Sequence[Heard]) -> bool:
        return sum(len(word.tokens) for word in final) <= int(self._writer.model.max_positions) // 3

    def breaks_after(self, word: Heard) -> bool:
        """The next sentence may be in another language."""
        return self._options.multilingual and word.ends_sentence

    def keep(self, words: Sequence[Heard]) -> None:
        if words[-1].language != self.language:
            self._context.forget()
        self.language = words[-1].language

    def pass_over(self, words: Sequence[Heard]) -> None:
        if self._options.condition_on_prev_tokens:
            self._context.carry(token for word in words for token in word.tokens)

    async def _hear(self, window: Window, said: list[int], *, behind: bool) -> list[Heard]:
        writer, threshold = self._writer, self._options.no_speech_threshold
        states = writer.model.brief_states(self._log_mel(window.samples), _positions(window, self.size))
        probe = await writer.probe(states)
        if threshold is not None and probe.no_speech > threshold / 2 and window.is_steady():
            return []
        language = self._language_for(probe, window, begun=bool(said))
        attempt = await self._attempt(window, states, language, said, timed=behind)
        if threshold is not None and probe.no_speech > threshold and attempt.unlikely:
            return []

        tokens, decode = writer.controls.text_of(attempt.tokens), writer.tokenizer.decode
        spaced = writer.uses_spaces(language)
        if said:  # a final word cannot grow
            tokens = list(itertools.dropwhile(lambda token: not _opens(decode([token]), spaced=spaced), tokens))
        if not (words := split_words(tokens, decode, len(said), spaced=spaced)):
            return []
        tokens = said + tokens
        align([*split_words(said, decode, 0, spaced=spaced), *words], tokens, window, writer, states, language)
        edges, sounding = [len(said), *(word.tokens.start for word in words[1:]), len(tokens)], window.sounding()

        def heard(word: Spoken, first: int, stop: int) -> Heard:
            text = " " * spaced + word.text.strip() if first == len(said) else word.text
            times = seconds_at(window, word.start), seconds_at(window, word.end)
            scores = word.probability, attempt.avg_logprob, probe.no_speech
            return Heard(text, tokens[first:stop], *times, *scores, language, attempt.temperature)

        while words and not sounding[max(words[-1].start - 5, 0) :].any():  # text that lies in silence was invented
            words.pop()
        return list(map(heard, words, edges, edges[1:]))

    def _language_for(self, probe: Probe, window: Window, *, begun: bool) -> str:
        """A few words may be too few to tell, and then none of them is final yet."""
        size, known = len(window.samples), self.language
        tells = probe.probability >= SURE and (size >= _TELLS_LANGUAGE or probe.language == known)
        if known is None or (self._options.multilingual and not begun):
            self.is_sure = tells or size >= _MUST_TELL
            return probe.language
        self.is_sure = True
        if not self._options.multilingual and self._foreign < _PLAIN_HEARINGS:
            plain = tells and probe.probability >= _PLAINLY and probe.no_speech < 0.5
            self._foreign = self._foreign + 1 if plain and probe.language != known else 0
            if self._foreign == _PLAIN_HEARINGS:
                heard, expected = (LANGUAGES[code].title() for code in (probe.language, known))
                warn(
                    f"{self._name} has {heard} at {window.start:.0f} s, which is taken for {expected}. "
                    "Set multilingual=True to follow changes of language."
                )
        return known

    async def _attempt(self, window: Window, states: Any, language: str, said: list[int], *, timed: bool) -> Attempt:
        """Speech that is cut off always scores badly, so only a loop calls for the next temperature.

        Without timestamps, Whisper writes to the last word. With them, it is less apt to skip a passage.
        """
        writer, until = (self._timed, window.speech_remains_until()) if timed else (self._writer, 0)
        said = [writer.controls.first_time, *said] if timed and said else said
        for temperature in self._options.temperature:
            attempt = await writer.attempt(states, language, self._context.tokens, temperature, until, said)
            if not attempt.loops:
                break
            self._context.forget()
        return attempt


def _positions(window: Window, size: int) -> Array:
    """The frames to encode: the sound, and a sample of the padding, without which Whisper does not stop writing."""
    near = min(len(window.samples) // FRAME + _NEAR_PADDING, frames := size // FRAME)
    return np.concatenate([np.arange(near), np.arange(frames - 1, near - 1, -_PADDING_STEP)[::-1]])


def _before_omission(words: list[Heard], final: Sequence[Heard], window: Window) -> list[Heard]:
    """The words up to the first that follows seconds of sound with no word. The rest is then heard again."""
    speech = window.sounding()
    for pause in window.pauses():
        speech[pause.start : pause.stop] = False
    for place, (before, word) in enumerate(itertools.pairwise([*final[-1:], *words]), not final):
        first, last = (max(round((each.end - window.start) * RATE / FRAME), 0) for each in (before, word))
        if speech[first:last].sum() > _OMISSION:
            return words[:place]
    return words


def _opens(piece: str, *, spaced: bool) -> bool:
    """Whether a token can be a word's first."""
    return piece[:1].isspace() if spaced else piece[:1].isalnum() or piece[:1] in " \N{REPLACEMENT CHARACTER}"
