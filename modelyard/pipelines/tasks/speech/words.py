"""The time of each word, from where the decoder looks while it writes the word."""

import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modelyard.generation.decoder import Logits
from modelyard.generation.search import log_softmax

_LONGEST_USUAL_WORD = 35  # frames


@dataclass
class Spoken:
    """A word with its punctuation. Its times count frames from the window's start."""

    text: str
    tokens: range  # its place among the window's text tokens, without the punctuation that follows
    start: int = 0
    end: int = 0
    probability: float = 0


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
    probabilities = np.exp(log_softmax(logits)[np.arange(len(tokens)), tokens])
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
    weights = np.exp(log_softmax(scores))
    weights = (weights - weights.mean(axis=1, keepdims=True)) / (weights.std(axis=1, keepdims=True) + 1e-12)
    half = smoothing // 2
    total = np.zeros(weights[0, skipped:].shape)
    for head in np.pad(weights[:, skipped:], [(0, 0), (0, 0), (half, half)], "reflect"):
        total += np.sort(np.lib.stride_tricks.sliding_window_view(head, 2 * half + 1, axis=1))[..., half]
    return cheapest_path(-total)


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


def _is_punctuation(text: str) -> bool:
    return all(character.isspace() or unicodedata.category(character)[0] == "P" for character in text)
