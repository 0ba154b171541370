"""Words that come with their own times, as CTC and live recognition give them, and the segments that they make."""

import statistics
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from modelyard.pipelines.tasks.speech.segments import Segment, Word

_PAUSE, _BREATH, _LONGEST = 0.5, 0.1, 15  # seconds
_SENTENCE_ENDS = tuple(".!?。！？")


class Heard(NamedTuple):
    """A word, and what was found about the window that it was heard in."""

    text: str  # with the space before it, in a script that has spaces
    tokens: list[int]
    start: float
    end: float
    probability: float
    avg_logprob: float
    no_speech_prob: float
    language: str | None = None
    temperature: float = 0.0

    @property
    def ends_sentence(self) -> bool:
        return self.text.endswith(_SENTENCE_ENDS)


def text_of(words: Iterable[Heard]) -> str:
    return "".join(word.text for word in words)


def sentences_of(words: Iterable[Heard]) -> list[list[Heard]]:
    """Runs of words that end at a pause, at a sentence's end, or when they get too long."""
    runs: list[list[Heard]] = []
    for word in words:
        if not runs or _ends_before(runs[-1], word):
            runs.append([])
        runs[-1].append(word)
    return runs


def segment_of_words(words: Sequence[Heard], *, timed: bool) -> Segment:
    text = text_of(words).strip()
    segment: Segment = {
        "start": words[0].start,
        "end": words[-1].end,
        "text": text,
        "language": words[0].language,
        "token_ids": [token for word in words for token in word.tokens],
        "temperature": max(word.temperature for word in words),
        "avg_logprob": statistics.fmean(word.avg_logprob for word in words),
        "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
        "no_speech_prob": min(word.no_speech_prob for word in words),
    }
    if timed:
        segment["words"] = [
            Word(word=word.text.strip(), start=word.start, end=word.end, probability=word.probability) for word in words
        ]
    return segment


def _ends_before(run: Sequence[Heard], word: Heard) -> bool:
    gap = word.start - run[-1].end
    return gap >= (_BREATH if run[-1].ends_sentence else _PAUSE) or word.end - run[0].start > _LONGEST
