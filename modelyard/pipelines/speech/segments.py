"""A window's tokens, as stretches of text with their times."""

from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

from modelyard.pipelines.speech.controls import Controls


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
