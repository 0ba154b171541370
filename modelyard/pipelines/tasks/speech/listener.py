"""From a recording to its text: `Transcript` cuts it into windows, and `Listener` decides what was said in each."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, TypedDict

from modelyard.errors import InputError, warn
from modelyard.generation import Engine
from modelyard.pipelines.batching import Job
from modelyard.pipelines.tasks.speech.attempts import Attempt, Probe, Writer
from modelyard.pipelines.tasks.speech.options import SpeechOptions
from modelyard.pipelines.tasks.speech.segments import Segment, Span, add_words, segment_of, spans_of
from modelyard.pipelines.tasks.speech.switches import SURE, Encoded, Phrases
from modelyard.preprocessors.audio import RATE, LogMel, Recording, Samples
from modelyard.preprocessors.audio.languages import LANGUAGES
from modelyard.preprocessors.audio.windows import FRAME, Window, windows

_LEAST_STEP = RATE  # samples: the least that a window moves on by
_NEARLY_FULL = 20 * RATE
_SKIPPED = 125  # frames of speech between two segments: more than their times are ever wrong by
_SURE_TEMPERATURE = 0.5  # text that took a higher one is not carried to the next window
_PLAINLY, _PLAIN_SPEECH = 0.9, 4 * RATE  # the probability of a language, and the samples, that are worth a warning
_SURELY_UNMIXED = 0.98
_UNLIKELY = 20  # times less likely than another language
_JOINED = tuple(" \n,.;:!?")  # text that begins with one of these needs no space before it


class Transcribed(TypedDict):
    text: str
    language: str | None
    duration: float
    segments: list[Segment]


class Transcript(Job):
    """Cuts the recording into windows, has the listener recognise each, and joins their text in order."""

    def __init__(
        self, recording: Recording, listener: "Listener", engine: Engine, size: int, options: SpeechOptions
    ) -> None:
        # Trimming keeps times right, but changes what the model writes. Without times, a clip gives the exact tokens.
        blocks = limited(recording, options.max_duration)
        pieces = windows(blocks, size, offset=recording.offset, whole_clips=not options.timestamps)
        super().__init__(engine, self._recognise, pieces)
        self._recording, self._listener = recording, listener
        self.text = ""
        self.segments: list[Segment] = []
        self.position = 0.0  # in seconds: everything before it is in the text

    @property
    def can_start(self) -> bool:
        return super().can_start and not (self.requests and self._listener.needs_order)

    async def _recognise(self, window: Window) -> tuple[list[Segment], float]:
        return await self._listener.recognise(window), window.end

    def take(self, value: tuple[list[Segment], float]) -> None:
        segments, self.position = value
        for segment in segments:
            self.text += segment["text"].rstrip() if self.text else segment["text"].strip()
            self.segments.append({**segment, "text": segment["text"].strip()})

    def outputs(self) -> Transcribed:
        seconds = defaultdict[str | None, float](float)
        for segment in self.segments:
            seconds[segment["language"]] += segment["end"] - segment["start"]
        language = max(seconds, key=seconds.__getitem__, default=self._listener.language)
        return {"text": self.text, "language": language, "duration": self.position, "segments": self.segments}

    def close(self) -> None:
        super().close()
        self._recording.blocks.close()


def limited(recording: Recording, seconds: float | None) -> Generator[Samples]:
    """A stated length is refused at once. A file may also state none, or a false one."""

    def check(time: float) -> None:
        if seconds and time > seconds:
            raise InputError(f"{recording.name} is longer than the limit of {seconds:,g} seconds.")

    count = recording.offset
    with closing(recording.blocks):
        check(max(count / RATE, 0 if recording.guessed else recording.duration or 0))
        for block in recording.blocks:
            check((count := count + len(block)) / RATE)
            yield block


class Listener:
    """Decides whether a window has speech, which attempt counts, and what to hear again. It serves one recording."""

    def __init__(self, writer: Writer, log_mel: LogMel, name: str) -> None:
        self._writer, self._log_mel, self._options, self._name = writer, log_mel, writer.options, name
        self._context = Context(writer)
        self._plainly_heard: dict[str, float] = {}  # the first two languages, and when each was heard
        self.language = writer.options.language if writer.controls.languages else "en"

    @property
    def needs_order(self) -> bool:
        """Whether the next window must wait for the one before."""
        return self.language is None or self._options.condition_on_prev_tokens or self._options.multilingual

    async def recognise(self, window: Window) -> list[Segment]:
        if not window.sounding().any():
            return []
        whole, found = await self._encode(window), list[Segment]()
        if self._options.multilingual:
            parts = await Phrases(whole, self._writer).by_language(self._encode, self.language)
        else:
            parts = [whole]
            await self._warn_of_switch(whole)
        for part in parts:
            segments, rest = await self._hear(part)
            found += segments
            for remainder in rest:
                found += await self.recognise(remainder)
        return found

    async def _encode(self, window: Window) -> Encoded:
        states = self._writer.model.hidden_states(self._log_mel(window.samples))
        return Encoded(window, states, await self._writer.probe(states))

    async def _warn_of_switch(self, whole: Encoded) -> None:
        """To look within a window takes time, so that needs a doubt, and is left out if the user gave the language."""
        heard, parts = self._plainly_heard, [whole]
        if len(heard) > 1:
            return
        doubt = whole.probe.probability < _SURELY_UNMIXED and len(whole.window.samples) >= 2 * _PLAIN_SPEECH
        if doubt and not self._options.language and (phrases := Phrases(whole, self._writer)).seem_mixed:
            parts = await phrases.by_language(self._encode, self.language)
        for window, _, probe in parts:
            plain = probe.probability >= _PLAINLY and probe.no_speech < 0.5 and len(window.samples) >= _PLAIN_SPEECH
            if plain and len(heard) < 2 and probe.language not in heard:
                heard[probe.language] = window.start
                if len(heard) == 2:
                    both = " and ".join(f"{LANGUAGES[code].title()} at {time:.0f} s" for code, time in heard.items())
                    warn(f"{self._name} changes language: it has {both}. Set multilingual=True to follow the changes.")

    def _language_for(self, probe: Probe) -> str:
        """A few words may be too few to tell. The language then stays, unless the model has nearly ruled it out."""
        if self.language is None:
            return probe.language
        switches = probe.probability >= SURE or probe.chances[self.language] < probe.probability / _UNLIKELY
        return probe.language if switches and self._options.multilingual else self.language

    async def _hear(self, encoded: Encoded) -> tuple[list[Segment], list[Window]]:
        (window, states, probe), writer, threshold = encoded, self._writer, self._options.no_speech_threshold
        sounding, language, no_speech = window.sounding(), self._language_for(probe), probe.no_speech
        if not sounding.any() or (threshold is not None and no_speech > threshold / 2 and window.is_steady()):
            return [], []
        if language != self.language:
            self._context.forget()
        doubtful = threshold is not None and no_speech > threshold
        if not doubtful:
            self.language = language
        attempt = await self._best_attempt(window, states, language, doubtful=doubtful)
        if doubtful and attempt.unlikely:
            return [], []

        spans, rest = self._settle(window, attempt)
        heard = window.part(0, rest[0].offset - window.offset) if rest else window
        decode = writer.tokenizer.decode
        # Text that is placed in silence, or past the end, was invented.
        spans = [span for span in spans if sounding[span.start : span.end].any() and decode(span.tokens).strip()]
        segments = [segment_of(span, decode(span.tokens), heard, attempt, language, no_speech) for span in spans]
        if segments:
            self.language = language
            # Whisper begins a window with a space, but many fine-tuned checkpoints do not.
            if writer.uses_spaces(language) and not segments[0]["text"].startswith(_JOINED):
                segments[0]["text"] = " " + segments[0]["text"]
            if self._options.timestamps == "word":
                add_words(segments, heard, writer, states, language)
        if attempt.temperature > _SURE_TEMPERATURE:
            self._context.forget()
        elif self._options.condition_on_prev_tokens and not attempt.loops:
            self._context.carry(token for span in spans for token in span.tokens)
        return segments, rest

    async def _best_attempt(self, window: Window, states: Any, language: str, *, doubtful: bool) -> Attempt:
        """Go through the temperatures until the text neither loops nor scores badly."""
        # The model leaves out a full window's last segment, in case it goes on in the next. Here windows end in pauses.
        go_on_until = window.speech_remains_until() if len(window.samples) > _NEARLY_FULL else 0
        attempts: list[Attempt] = []
        for temperature in self._options.temperature:
            attempt = await self._writer.attempt(states, language, self._context.tokens, temperature, go_on_until)
            if attempt.loops:
                self._context.forget()
            if (doubtful and attempt.unlikely) or not (attempt.unlikely or attempt.loops):  # no speech, or good text
                return attempt
            attempts.append(attempt)
        return max(attempts, key=lambda attempt: (not attempt.loops, attempt.avg_logprob))

    def _settle(self, window: Window, attempt: Attempt) -> tuple[list[Span], list[Window]]:
        """The spans to keep, and the parts of the window that they leave to be heard again."""
        controls, size = self._writer.controls, len(window.samples)
        if self._options.timestamps:
            spans = spans_of(attempt.tokens, controls)
        else:
            spans = [Span(0, None, controls.text_of(attempt.tokens))]
        closed = [span for span in spans if span.end is not None]
        for place, span in enumerate(closed):  # the model sometimes skips a passage, and goes on after it
            start, stop = (closed[place - 1].end or 0) if place else 0, span.start
            if start + _SKIPPED < stop < (size - _LEAST_STEP) / FRAME and window.speech()[start:stop].sum() > _SKIPPED:
                return closed[:place], [window.part(start * FRAME, stop * FRAME), window.part(stop * FRAME)]
        reached = (closed[-1].end or 0) if closed else 0
        # By opening a segment and leaving it empty, the model says that there is more. It may also just stop early.
        more = len(attempt.tokens) > 2 and all(token in controls.times for token in attempt.tokens[-2:])
        early = closed == spans and reached < window.speech_remains_until()
        if (more or early or not attempt.ended) and _LEAST_STEP <= reached * FRAME <= size - _LEAST_STEP // 2:
            return closed, [window.part(reached * FRAME)]
        if not (attempt.ended or attempt.loops) and size >= 8 * _LEAST_STEP:  # more text than there are positions
            cut = window.pause(0.35, 0.65)
            return [], [window.part(0, cut), window.part(cut)]
        return spans, []


class Context:
    """The text before a window, in half of the model's positions: the user's prompt, then the latest words."""

    def __init__(self, writer: Writer) -> None:
        self.room: int = writer.model.max_positions // 2 - 1
        text = (writer.options.initial_prompt or "").strip()
        self.prompt = writer.controls.text_of(writer.tokenizer.encode_literally(f" {text}")) if text else []
        self._carried: list[int] = []

    @property
    def tokens(self) -> list[int]:
        return self.prompt[-self.room :] + self._carried

    def carry(self, tokens: Iterable[int]) -> None:
        self._carried += tokens
        del self._carried[: max(0, len(self.prompt) + len(self._carried) - self.room)]

    def forget(self) -> None:
        self._carried = []
