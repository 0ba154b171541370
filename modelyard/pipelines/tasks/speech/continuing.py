"""Whisper for live audio. The final words are put in its mouth, so that it writes only those that follow."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

from modelyard.pipelines.batching import Job
from modelyard.pipelines.tasks.speech.attempts import Attempt, Writer
from modelyard.pipelines.tasks.speech.listener import Context
from modelyard.pipelines.tasks.speech.segments import Spoken, align, seconds_at, split_words
from modelyard.pipelines.tasks.speech.sentences import Heard
from modelyard.preprocessors.audio import RATE, LogMel, Window

_TELLS_LANGUAGE = 3 * RATE  # samples


class WhisperHearer:
    context = float(os.environ.get("CTX", 10))

    def __init__(self, writer: Writer, log_mel: LogMel) -> None:
        self._writer = dataclasses.replace(writer, options=writer.options.model_copy(update={"timestamps": bool(os.environ.get("TS"))}))
        self._log_mel, self._options, self._context = log_mel, writer.options, Context(writer)
        self.size = log_mel.chunk_length * RATE
        self.language = writer.options.language if writer.controls.languages else "en"

    def words_after(self, window: Window, final: Sequence[Heard]) -> list[Heard]:
        said = [token for word in final for token in word.tokens]
        words: list[Heard] = Job(self._writer.model.engine, lambda each: self._hear(each, said), [window]).finish()
        return words

    def is_sure(self, window: Window) -> bool:
        return self.language is not None or len(window.samples) >= _TELLS_LANGUAGE

    def keep(self, words: Sequence[Heard]) -> None:
        self.language = words[-1].language

    def pass_over(self, words: Sequence[Heard]) -> None:
        if self._options.condition_on_prev_tokens:
            self._context.carry(token for word in words for token in word.tokens)

    async def _hear(self, window: Window, said: list[int]) -> list[Heard]:
        writer, threshold = self._writer, self._options.no_speech_threshold
        states = writer.model.hidden_states(self._log_mel(window.samples))
        language, no_speech = await writer.probe(states, self.language)
        if threshold is not None and no_speech > threshold / 2 and window.is_steady():
            return []
        attempt = await self._attempt(window, states, language, said)
        if threshold is not None and no_speech > threshold and attempt.unlikely:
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
            scores = word.probability, attempt.avg_logprob, no_speech
            return Heard(text, tokens[first:stop], *times, *scores, language, attempt.temperature)

        while words and not sounding[max(words[-1].start - 5, 0) :].any():  # text that is placed in silence was invented
            words.pop()
        return list(map(heard, words, edges, edges[1:]))

    async def _attempt(self, window: Window, states: Any, language: str, said: list[int]) -> Attempt:
        """Speech that is cut off always scores badly, so only a loop calls for the next temperature."""
        for temperature in self._options.temperature:
            attempt = await self._writer.attempt(states, language, self._context.tokens, temperature, window.speech_remains_until(), said)
            if not attempt.loops:
                break
            self._context.forget()
        return attempt


def _opens(piece: str, *, spaced: bool) -> bool:
    """Whether a token can be a word's first."""
    return piece[:1].isspace() if spaced else piece[:1].isalnum() or piece[:1] in " \N{REPLACEMENT CHARACTER}"
