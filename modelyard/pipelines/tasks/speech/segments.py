"""A window's tokens, as stretches of text with their times. A word's come from where the decoder looks meanwhile."""

import functools
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from modelyard.generation.decoder import Logits
from modelyard.pipelines.tasks.speech.attempts import Attempt, Controls, Writer
from modelyard.preprocessors.audio import FRAME, RATE, Window

_LONGEST_USUAL_WORD, _EARLY = 35, 15  # frames


class Word(TypedDict):
    word: str
    start: float
    end: float
    probability: float


class Segment(TypedDict):
    start: float
    end: float
    text: str
    language: str | None  # None from a model that does not tell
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
        if controls.is_text(token):
            text.append(token)
        elif token in controls.times:
            frame = token - controls.first_time
            if text:
                spans.append(Span(start, frame, text))
            start, text = frame, []
    return [*spans, Span(start, None, text)] if text else spans


def segment_of(span: Span, text: str, window: Window, attempt: Attempt, language: str, no_speech: float) -> Segment:
    return {
        "start": seconds_at(window, span.start),
        "end": seconds_at(window, span.end),
        "text": text,
        "language": language,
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
    align([word for group in groups for word in group], text, window, writer, states, language)

    for segment, group in zip(segments, groups, strict=True):
        segment["words"] = words = [
            Word(
                word=word.text.strip(),
                start=seconds_at(window, word.start),
                end=seconds_at(window, word.end),
                probability=word.probability,
            )
            for word in group
        ]
        segment["start"], segment["end"] = words[0]["start"], words[-1]["end"]


def align(
    words: Sequence["Spoken"], text: list[int], window: Window, writer: Writer, states: Any, language: str
) -> None:
    """Give times to the words of `text`, which is all that was said in `window`."""
    prompt = writer.controls.prompt(language, translate=writer.options.translate, timestamps=False)
    scores, logits = writer.model.alignment(states, prompt + text)
    first, frames = len(prompt) - 1, len(window.samples) // FRAME
    starts = token_starts(scores[..., :frames], first, writer.model.settings.median_filter_width)
    time_words(words, text, starts, writer.controls.only_text(logits[first:-1]))
    pauses = window.pauses()
    for word in words:
        word.leave_out(pauses)


def seconds_at(window: Window, frame: int | None) -> float:
    """A time in the recording, in whole milliseconds, and never past the window's end."""
    place = len(window.samples) if frame is None else min(frame * FRAME, len(window.samples))
    return (window.offset + place) * 1000 // RATE / 1000


@dataclass
class Spoken:
    """A word with its punctuation. Its times count frames from the window's start."""

    text: str
    tokens: range  # its place among the window's text tokens, without the punctuation that follows
    start: int = 0
    end: int = 0
    probability: float = 0

    def leave_out(self, pauses: Sequence[range]) -> None:
        """No word holds a pause. It lies on the side that has more of its time, given that the path runs early.

        One that lies wholly within a pause stays, since a quiet voice beside a loud one passes for a pause.
        """
        for pause in pauses:
            before, after = pause.start - self.start, self.end - pause.stop
            if pause.start < self.end and self.start < pause.stop and max(before, after) > 0:
                if before < after + _EARLY:
                    self.start = min(pause.stop, self.end - 1)
                else:
                    self.end = pause.start


def split_words(
    tokens: Sequence[int], decode: Callable[[Sequence[int]], str], offset: int, *, spaced: bool
) -> list[Spoken]:
    """In a script without spaces, a word is the fewest tokens that make whole characters."""
    words: list[Spoken] = []
    first = 0
    for stop in range(1, len(tokens) + 1):
        piece = decode(tokens[first:stop])
        if piece.endswith("\N{REPLACEMENT CHARACTER}") and stop < len(tokens):
            continue
        opens = not words or piece[:1].isspace() or not (spaced or _is_punctuation(piece))
        if opens and not (words and _is_punctuation(words[-1].text)):
            words.append(Spoken("", range(offset + first, offset + stop)))
        words[-1].text += piece
        if not _is_punctuation(piece):
            words[-1].tokens = range(words[-1].tokens.start, offset + stop)
        first = stop
    return [word for word in words if word.text.strip()]


def time_words(words: Sequence[Spoken], tokens: Sequence[int], starts: Sequence[int], logits: Logits) -> None:
    """`starts` has the frame at which each token begins, and one more for the end. `logits` predict each token."""
    probabilities = np.array([_softmax(row)[token] for row, token in zip(logits, tokens, strict=True)])
    for word in words:
        word.start, word.end = starts[word.tokens.start], starts[word.tokens.stop]
        word.probability = float(probabilities[word.tokens].mean())

    # The path leaves no frame out, so a pause is counted to the word after it.
    usual = min(
        statistics.median([word.end - word.start for word in words if word.end > word.start] or [0]),
        _LONGEST_USUAL_WORD,
    )
    for before, word in zip([None, *words], words, strict=False):
        if before is None or _is_punctuation(before.text[-1]):
            word.start = max(word.start, word.end - round(2 * usual))


def token_starts(scores: NDArray[np.float32], skipped: int, smoothing: int) -> list[int]:
    """From attention scores, [heads, tokens, frames], the frame at which each token but the first `skipped` begins."""
    total = np.zeros(scores[0, skipped:].shape, np.float32)
    for head in scores:  # one at a time fits in the processor's cache
        weights = _softmax(head)
        weights = (weights - weights.mean(axis=0)) / (weights.std(axis=0) + 1e-12)
        total += median_filter(weights[skipped:], smoothing // 2)
    return cheapest_path(-total.astype(np.float64))


def median_filter(rows: NDArray[np.float32], half: int) -> NDArray[np.float32]:
    """The median of each value and `half` on either side. A bubble sort of whole arrays is quicker than many sorts."""
    padded = np.pad(rows, [(0, 0), (half, half)], "reflect")
    values = [padded[:, shift : shift + rows.shape[1]] for shift in range(2 * half + 1)]
    for _ in range(half):  # each pass takes out the largest
        largest = values.pop()
        for place, other in enumerate(values):
            values[place], largest = np.minimum(largest, other), np.maximum(largest, other)
    return functools.reduce(np.maximum, values)


def cheapest_path(cost: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping from corner to corner. Returns the column at which the path enters each row."""
    rows, columns = cost.shape
    # entries[i, j] is the cost of entering row i at column j, less that row's cost before j. So a row's totals are a
    # running minimum, and only the rows need a loop.
    entries, totals = np.full((2, rows, columns), np.inf)
    entries[0, 0] = 0
    for row, sums in enumerate(cost.cumsum(axis=1)):
        if row:
            above = totals[row - 1]
            entries[row] = np.minimum(above, np.concatenate([[np.inf], above[:-1]])) - (sums - cost[row])
        totals[row] = sums + np.minimum.accumulate(entries[row])

    starts, column = [], columns - 1
    for row in reversed(range(rows)):
        column = int(entries[row, : column + 1].argmin())
        starts.append(column)
        if column and totals[row - 1, column - 1] < totals[row - 1, column]:
            column -= 1
    return starts[::-1]


def _softmax(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    powers: NDArray[np.float32] = np.exp(scores - scores.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers


def _is_punctuation(text: str) -> bool:
    return all(character.isspace() or unicodedata.category(character)[0] == "P" for character in text)
