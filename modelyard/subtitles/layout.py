"""Timed text to cues, and a cue to lines. Both take the cheapest breaks that keep within the limits."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from modelyard.errors import ConfigError
from modelyard.subtitles.breaks import Break, break_between, needs_space, pieces, width

# Times here are whole milliseconds, as they are written, so that rounding cannot take a cue over a limit.
_CLEAR_PAUSE = 800  # as good a place to break as the end of a sentence
_LONG_PAUSE = 1500  # no cue lasts through one
_READABLE, _BRIEFEST = 1000, 200  # how long a cue stays if the next leaves room, and in any case

_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")


@dataclass(frozen=True, kw_only=True)
class CueLimits:
    max_line_width: int = field(default=42, metadata={"least": 2, "most": 200})
    """In columns. A wide character, as in Chinese, Japanese and Korean, takes two."""

    max_lines: int = field(default=2, metadata={"least": 1, "most": 8})
    max_cue_seconds: float = field(default=7.0, metadata={"least": 1, "most": 60})

    def __post_init__(self) -> None:
        for each in fields(self):
            value, (least, most), whole = getattr(self, each.name), each.metadata.values(), each.type is int
            if not (isinstance(value, int if whole else int | float) and least <= value <= most):
                raise ConfigError(
                    f"{each.name} must be a{' whole' * whole} number from {least} to {most}, not {value!r}."
                )


class Cue(NamedTuple):
    start: float
    end: float
    text: str  # its lines, with a newline between them


class _Piece(NamedTuple):
    """Text that is never broken: as a rule a word with its punctuation."""

    text: str
    width: int
    start: int
    end: int
    spaced: bool  # whether a space comes before it
    kind: Break = Break.SENTENCE  # of the place before it
    pause: int = 0  # before it

    @property
    def break_cost(self) -> float:
        return self.kind * max(1 - self.pause / _CLEAR_PAUSE, 0)


_Run = Sequence[_Piece]


def lay_out(segments: Iterable[Mapping[str, Any]], limits: CueLimits, escape: Callable[[str], str] = str) -> list[Cue]:
    def clean(text: str) -> str:
        return escape(" ".join(text.translate(_CONTROLS).split()))

    groups: list[_Run] = []
    for run, is_timed in _runs(segments, clean, limits.max_line_width):
        fits = not is_timed and sum(1 for _ in _cue_costs(run, limits, 0)) == len(run)
        groups += [run] if fits else _cheapest(run, partial(_cue_costs, run, limits))
    return [Cue(start / 1000, end / 1000, _wrapped(group, limits)) for group, start, end in _shown(groups, limits)]


def _runs(
    segments: Iterable[Mapping[str, Any]], clean: Callable[[str], str], limit: int
) -> list[tuple[list[_Piece], bool]]:
    """The stretches that a cue may not span, and whether each has word times. Only those join their neighbours."""
    runs: list[tuple[list[_Piece], bool]] = []
    language = None
    for segment in sorted(segments, key=lambda segment: segment["start"]):
        if not (text := clean(segment["text"])):
            continue
        times = _word_times(
            text, [(clean(each["word"]), each["start"], each["end"]) for each in segment.get("words") or ()]
        )
        if not (times and runs and runs[-1][1] and segment.get("language") == language):
            runs.append(([], bool(times)))
        language, run = segment.get("language"), runs[-1][0]
        times = times or _spread(text, segment["start"], segment["end"])
        for place in pieces(text, limit):
            own = text[place.start : place.stop]
            spaced = text[place.start - 1] == " " if place.start else not run or needs_space(run[-1].text, own)
            piece = _Piece(own, width(own), times[place.start][0], times[place[-1]][1], spaced)
            run.append(_after(run[-1], piece, opens_segment=not place.start) if run else piece)
    return runs


def _after(before: _Piece, piece: _Piece, *, opens_segment: bool) -> _Piece:
    kind = break_between(before.text, piece.text, spaced=piece.spaced)
    kind = min(kind, Break.WORD) if opens_segment and not piece.spaced else kind
    start = max(piece.start, before.start)
    return piece._replace(start=start, end=max(piece.end, start), kind=kind, pause=max(start - before.end, 0))


def _word_times(text: str, words: Sequence[tuple[str, float, float]]) -> list[tuple[int, int]]:
    """Each character's start and end. There are none if the words do not spell the text, as after an edit to it."""
    times: list[tuple[int, int]] = []
    for word, start, end in words:
        word = " " * text.startswith(" ", len(times)) + word if word else ""
        if not text.startswith(word, len(times)):
            return []
        times += _spread(word, start, end)
    return times if len(times) == len(text) else []


def _spread(text: str, start: float, end: float) -> list[tuple[int, int]]:
    """Share a time out evenly over the characters that are spoken. Spaces and punctuation take none."""
    spoken = [unicodedata.category(character)[0] not in "PZ" for character in text]
    spoken = spoken if any(spoken) else [True] * len(text)
    edges, step = [1000 * max(start, 0)], 1000 * max(end - start, 0) / max(sum(spoken), 1)
    for takes_time in spoken:
        edges.append(edges[-1] + step * takes_time)
    return list(pairwise(map(round, edges)))


def _cheapest(run: _Run, costs_from: Callable[[int], Iterable[float]]) -> list[_Run]:
    """The best way to cut a run. `costs_from(n)` are those of the parts that begin at n, for as long as they fit."""
    best = [(0.0, 0), *[(math.inf, 0)] * len(run)]  # for each end: the least cost, and where the last part begins
    for first, piece in enumerate(run):
        before = best[first][0] + piece.break_cost
        for stop, cost in enumerate(costs_from(first), first + 1):
            best[stop] = min(best[stop], (before + cost, first))
    cuts = [len(run)]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][1])
    return [run[first:stop] for first, stop in pairwise(reversed(cuts))]


def _cue_costs(run: _Run, limits: CueLimits, first: int) -> Iterator[float]:
    """Cues should be few and even, last long enough to be read, and not run on over a sentence's end or a pause."""
    lines, column, within = 1, 0, 0.0
    for place in range(first, len(run)):
        piece, duration = run[place], run[place].end - run[first].start
        if place > first:
            column += piece.spaced
            within += 2.5 * (piece.kind is Break.SENTENCE) + 2 * (piece.pause / _CLEAR_PAUSE) ** 2
        if (column := column + piece.width) > limits.max_line_width:
            lines, column = lines + 1, piece.width
        late = duration / (1000 * limits.max_cue_seconds)
        if place > first and (lines > limits.max_lines or late > 1 or piece.pause >= _LONG_PAUSE):
            return
        full = (lines - 1 + column / limits.max_line_width) / limits.max_lines
        yield 1 + 4 * max(full, late) ** 2 + 8 * max(1 - duration / _READABLE, 0) + within


def _line_costs(group: _Run, limit: int, first: int) -> Iterator[float]:
    """Above all, lines should be few. Then they should be even."""
    column = -group[first].spaced
    for place in range(first, len(group)):
        if (column := column + group[place].spaced + group[place].width) > limit:
            return
        yield 1000 + 20 * (column / limit) ** 2


def _wrapped(group: _Run, limits: CueLimits) -> str:
    lines = _cheapest(group, partial(_line_costs, group, limits.max_line_width))
    return "\n".join("".join(" " * piece.spaced + piece.text for piece in line).lstrip(" ") for line in lines)


def _shown(groups: Sequence[_Run], limits: CueLimits) -> Iterator[tuple[_Run, int, int]]:
    """Each group, with the times at which it appears and goes."""
    starts: list[int] = []
    for group in groups:
        starts.append(max(group[0].start, starts[-1] + _BRIEFEST if starts else 0))
    for group, start, following in zip_longest(groups, starts, starts[1:]):
        end = min(max(group[-1].end, start + _READABLE), start + int(1000 * limits.max_cue_seconds))
        yield group, start, min(end, following or end)
