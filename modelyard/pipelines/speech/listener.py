"""Recognises one window. Its methods are coroutines: they yield requests, and go on once those are done."""

import zlib
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from modelyard.errors import ConfigError, warn
from modelyard.generation import GenerationOptions, Request
from modelyard.generation.decoder import Logits
from modelyard.generation.search import log_softmax
from modelyard.pipelines.languages import LANGUAGES, UNSPACED
from modelyard.pipelines.speech.controls import Controls, TimestampRule
from modelyard.pipelines.speech.options import SpeechOptions
from modelyard.pipelines.speech.segments import Segment, Span, Word, spans_of
from modelyard.pipelines.speech.words import split_words, time_words, token_starts
from modelyard.preprocessors.audio import AudioPreprocessor
from modelyard.preprocessors.audio_windows import FRAME, Window
from modelyard.preprocessors.log_mel import RATE

_Result = TypeVar("_Result")
Work = Generator[Request, None, _Result]

_LEAST_STEP = RATE  # samples: the least that a window moves on by, and the least that is worth going back for
_LOOP_CHECK = 32  # tokens between two checks for a loop
_SURE_TEMPERATURE = 0.5  # text that took a higher one is not carried to the next window


class Attempt(NamedTuple):
    tokens: list[int]
    ended: bool  # by the model, and not for lack of room
    temperature: float
    avg_logprob: float
    compression_ratio: float
    loops: bool


class Listener:
    """What the windows of one recording share: the options, the language, and the text so far."""

    def __init__(self, model: Any, audio: AudioPreprocessor, controls: Controls, options: SpeechOptions) -> None:
        self._model, self._audio, self._controls, self._options = model, audio, controls, options
        known = controls.languages or ["en"]
        if (options.language or "en") not in known or (options.translate and not controls.languages):
            wanted = "translate" if options.translate and not controls.languages else "transcribe"
            limit = "has no token for it" if controls.languages else "knows English alone"
            raise ConfigError(
                f"This model cannot {wanted} {LANGUAGES.get(options.language or '', 'speech')}: it {limit}."
            )
        self.language = options.language if controls.languages else "en"
        self._room = model.max_positions // 2 - 1  # for the prompt and the carried text together
        self._prompt = self._encode_prompt(options.initial_prompt or "")
        self._carried: list[int] = []

    @property
    def needs_order(self) -> bool:
        """Whether the next window must wait for the one before."""
        return self.language is None or self._options.condition_on_prev_tokens

    def recognise(self, window: Window) -> Work[list[Segment]]:
        if len(window.samples) < FRAME or not window.sounding().any():
            return []
        options = self._options
        states = self._model.hidden_states(self._audio.log_mel(window.samples))
        language, no_speech = yield from self._probe(states)
        doubtful = options.no_speech_threshold is not None and no_speech > options.no_speech_threshold
        if (
            options.no_speech_threshold is not None
            and window.is_steady()
            and no_speech > options.no_speech_threshold / 2
        ):
            return []
        if not doubtful:
            self.language = language
        attempt = yield from self._best_attempt(states, language, doubtful=doubtful)
        if doubtful and self._scores_badly(attempt):
            return []

        spans, rest = self._settle(window, attempt)
        segments = self._segments(window, states, language, spans, attempt, no_speech)
        if segments:
            self.language = language
        sure = attempt.temperature <= _SURE_TEMPERATURE and not attempt.loops and options.condition_on_prev_tokens
        self._carried = [*self._carried[-self._room :], *(t for s in segments for t in s["token_ids"])] if sure else []
        del states
        for part in rest:
            segments += yield from self.recognise(part)
        return segments

    def _encode_prompt(self, text: str) -> list[int]:
        tokens = self._controls.text_of(self._audio.tokenizer.encode_literally(f" {text.strip()}".rstrip()))
        if len(tokens) > self._room:
            warn(f"initial_prompt has {len(tokens):,} tokens, and only the last {self._room} fit.")
        return tokens[-self._room :]

    def _probe(self, states: Any) -> Work[tuple[str, float]]:
        """The first token tells the language, and how likely it is that nothing is said."""
        controls, seen = self._controls, list[Logits]()
        request = Request([controls.start], GenerationOptions(max_new_tokens=1), 2, context=states)
        request.search.rules.append(lambda _, scores: seen.append(log_softmax(scores)))
        yield request
        request.result()
        language = self.language or max(controls.languages, key=lambda code: seen[0][controls.languages[code]])
        return language, float(np.exp(seen[0][controls.no_speech]))

    def _best_attempt(self, states: Any, language: str, *, doubtful: bool) -> Work[Attempt]:
        """Go through the temperatures until the text neither loops nor scores badly."""
        attempts: list[Attempt] = []
        for temperature in self._options.temperature:
            attempt = yield from self._attempt(states, language, temperature)
            bad = self._scores_badly(attempt)
            if (doubtful and bad) or not (bad or attempt.loops):
                return attempt
            if attempt.loops:
                self._carried = []
            attempts.append(attempt)
        return max(attempts, key=lambda attempt: (not attempt.loops, attempt.avg_logprob))

    def _attempt(self, states: Any, language: str, temperature: float) -> Work[Attempt]:
        options, controls, positions = self._options, self._controls, self._model.max_positions
        spare = self._room - len(self._prompt)
        context = self._prompt + self._carried[max(0, len(self._carried) - spare) :]
        timestamps = bool(options.timestamps)
        prompt = controls.prompt(language, translate=options.translate, timestamps=timestamps, context=context)

        def stuck(tokens: Sequence[int]) -> bool:
            written = tokens[len(prompt) :]
            return len(written) % _LOOP_CHECK == 0 and self._loops(self._compression_ratio(written))

        retries = len(options.temperature) > 1
        search = self._search_options(temperature)
        request = Request(prompt, search, positions, stops=stuck if retries else None, context=states)
        if timestamps:
            request.search.rules.append(TimestampRule(controls, len(prompt)))
        yield request
        tokens, reason, score = request.result()[0]
        ratio = self._compression_ratio(tokens)
        return Attempt(
            tokens, reason == "stop" and not self._loops(ratio), temperature, score, ratio, self._loops(ratio)
        )

    def _search_options(self, temperature: float) -> GenerationOptions:
        options, checkpoint = self._options, self._model.generation_defaults
        return GenerationOptions(
            max_length=self._model.max_positions,
            eos_token_id=(self._controls.end,),
            suppress_tokens=checkpoint.get("suppress_tokens", ()),
            begin_suppress_tokens=checkpoint.get("begin_suppress_tokens", ()),
            repetition_penalty=options.repetition_penalty,
            no_repeat_ngram_size=options.no_repeat_ngram_size,
            temperature=temperature,
            top_k=0,
            seed=options.seed,
            num_beams=1 if temperature else options.num_beams,
            num_return_sequences=options.best_of if temperature else 1,
            early_stopping=True,
            prompt_lookup_num_tokens=0,
        )

    def _compression_ratio(self, tokens: Sequence[int]) -> float:
        text = self._audio.tokenizer.decode(self._controls.text_of(tokens)).strip().encode()
        return len(text) / len(zlib.compress(text))

    def _loops(self, compression_ratio: float) -> bool:
        return compression_ratio > (self._options.compression_ratio_threshold or np.inf)

    def _scores_badly(self, attempt: Attempt) -> bool:
        least = self._options.logprob_threshold
        return least is not None and attempt.avg_logprob < least

    def _settle(self, window: Window, attempt: Attempt) -> tuple[list[Span], list[Window]]:
        """The spans to keep, and the parts of the window that they leave to be heard again."""
        controls, size = self._controls, len(window.samples)
        if self._options.timestamps:
            spans = spans_of(attempt.tokens, controls)
        else:
            spans = [Span(0, None, controls.text_of(attempt.tokens))]
        closed = [span for span in spans if span.end is not None]
        reached = (closed[-1].end or 0) * FRAME if closed else 0
        # By opening a segment and leaving it empty, the model says that there is more.
        more = len(attempt.tokens) > 2 and min(attempt.tokens[-2:]) >= controls.first_time
        if (more or not attempt.ended) and _LEAST_STEP <= reached <= size - _LEAST_STEP // 2:
            return closed, [window.part(reached)]
        if not (attempt.ended or attempt.loops) and size >= 8 * _LEAST_STEP:  # more text than there are positions
            cut = window.pause(0.35, 0.65)
            return [], [window.part(0, cut), window.part(cut)]
        return spans, []

    def _segments(
        self, window: Window, states: Any, language: str, spans: list[Span], attempt: Attempt, no_speech: float
    ) -> list[Segment]:
        """Text that is placed in silence, or past the end, was invented."""
        sounding, decode = window.sounding(), self._audio.tokenizer.decode
        spans = [span for span in spans if sounding[span.start : span.end].any() and decode(span.tokens).strip()]
        segments: list[Segment] = [
            {
                "start": _seconds(window, span.start),
                "end": _seconds(window, span.end),
                "text": decode(span.tokens),
                "token_ids": span.tokens,
                "temperature": attempt.temperature,
                "avg_logprob": attempt.avg_logprob,
                "compression_ratio": attempt.compression_ratio,
                "no_speech_prob": no_speech,
            }
            for span in spans
        ]
        if segments and self._options.timestamps == "word":
            for segment, words in zip(segments, self._words(window, states, language, spans), strict=True):
                segment["start"], segment["end"], segment["words"] = words[0]["start"], words[-1]["end"], words
        return segments

    def _words(self, window: Window, states: Any, language: str, spans: list[Span]) -> list[list[Word]]:
        translate, decode = self._options.translate, self._audio.tokenizer.decode
        text, groups = list[int](), []
        for span in spans:
            groups.append(split_words(span.tokens, decode, len(text), spaced=translate or language not in UNSPACED))
            text += span.tokens
        prompt = self._controls.prompt(language, translate=translate, timestamps=False)
        scores, logits = self._model.alignment(states, prompt + text)
        heard = scores[..., : max(1, len(window.samples) // FRAME)]
        starts = token_starts(heard, len(prompt) - 1, self._model.settings.median_filter_width)
        time_words(
            [word for group in groups for word in group],
            text,
            starts,
            logits[len(prompt) - 1 : -1, : self._controls.end],
        )
        return [
            [
                {
                    "word": word.text.strip(),
                    "start": _seconds(window, word.start),
                    "end": _seconds(window, word.end),
                    "probability": word.probability,
                }
                for word in group
            ]
            for group in groups
        ]


def _seconds(window: Window, frame: int | None) -> float:
    """A time in the recording, in whole milliseconds, and never past the window's end."""
    place = len(window.samples) if frame is None else min(frame * FRAME, len(window.samples))
    return (window.offset + place) * 1000 // RATE / 1000
