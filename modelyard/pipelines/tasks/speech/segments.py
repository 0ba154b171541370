"""A window's tokens, as stretches of text with their times."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from modelyard.pipelines.tasks.speech.attempts import Attempt, Writer
from modelyard.pipelines.tasks.speech.controls import Controls
from modelyard.pipelines.tasks.speech.words import split_words, time_words, token_starts
from modelyard.preprocessors.audio.log_mel import RATE
from modelyard.preprocessors.audio.windows import FRAME, Window


class Word(TypedDict):
    word: str
    start: float
    end: float
    probability: float


class Segment(TypedDict):
    start: float
    end: float
    text: str
    token_ids: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: NotRequired[list[Word]]


class Span(NamedTuple):
    """Text between two timestamps, which count frames from the window's start."""

    start: int
    end: int | None  # None where the model did not close it
    tokens: list[int]


def spans_of(tokens: Sequence[int], controls: Controls) -> list[Span]:
    spans, start = [], 0
    text: list[int] = []
    for token in tokens:
        if token < controls.end:
            text.append(token)
        elif token >= controls.first_time:
            frame = token - controls.first_time
            if text:
                spans.append(Span(start, frame, text))
            start, text = frame, []
    return [*spans, Span(start, None, text)] if text else spans


def segment_of(span: Span, text: str, window: Window, attempt: Attempt, no_speech: float) -> Segment:
    return {
        "start": _seconds(window, span.start),
        "end": _seconds(window, span.end),
        "text": text,
        "token_ids": span.tokens,
        "temperature": attempt.temperature,
        "avg_logprob": attempt.avg_logprob,
        "compression_ratio": attempt.compression_ratio,
        "no_speech_prob": no_speech,
    }


def add_words(segments: Sequence[Segment], window: Window, writer: Writer, states: Any, language: str) -> None:
    """The segments are all that was said in `window`. Their own times then follow those of their words."""
    spaced, text, groups = writer.uses_spaces(language), list[int](), []
    for segment in segments:
        groups.append(split_words(segment["token_ids"], writer.tokenizer.decode, len(text), spaced=spaced))
        text += segment["token_ids"]
    prompt = writer.controls.prompt(language, translate=writer.options.translate, timestamps=False)
    scores, logits = writer.model.alignment(states, prompt + text)
    first, frames = len(prompt) - 1, len(window.samples) // FRAME
    starts = token_starts(scores[..., :frames], first, writer.model.settings.median_filter_width)
    time_words([word for group in groups for word in group], text, starts, logits[first:-1, : writer.controls.end])

    for segment, group in zip(segments, groups, strict=True):
        segment["words"] = words = [
            Word(
                word=word.text.strip(),
                start=_seconds(window, word.start),
                end=_seconds(window, word.end),
                probability=word.probability,
            )
            for word in group
        ]
        segment["start"], segment["end"] = words[0]["start"], words[-1]["end"]


def _seconds(window: Window, frame: int | None) -> float:
    """A time in the recording, in whole milliseconds, and never past the window's end."""
    place = len(window.samples) if frame is None else min(frame * FRAME, len(window.samples))
    return (window.offset + place) * 1000 // RATE / 1000
