"""Subtitles from whisper-base: what they cost, and whether they keep their limits and their words."""

import re
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from benchmarks import data, metrics
from benchmarks.data import Clip
from benchmarks.harness import CONTROL, Bench, Worker, log
from benchmarks.races import race
from benchmarks.ratios import Comparison
from benchmarks.recordings import join, shuffled
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.speech import MODEL, OURS, shares

ROUNDS = 8
ENGINES = [OURS, OURS.control()]

LONGER_THAN = 30  # seconds: one window
WIDTH, LINES, MILLISECONDS = 42, 2, 7000
PLAIN, SUBTITLES = "a plain transcript", "subtitles"
CUES, OVER, WORDS, WRONG = "Cues", "Over a limit", "Words", "Lost or doubled"


class Cue(NamedTuple):
    start: int
    end: int
    lines: list[str]


def run(bench: Bench) -> Report:
    fleurs = data.fleurs()
    speeds = Table(
        f"{MODEL} in int8, in seconds of audio a second. A round is a clip of FLEURS, or a file of over "
        f"{LONGER_THAN} s from LibriSpeech.",
        {"Clips": ".1f", "Long files": ".1f"},
        corner="Output",
    )
    faults = Table(
        "Each language's clips of FLEURS, joined, as SRT. In Chinese and Japanese, a word is a character.",
        dict.fromkeys([CUES, OVER, WORDS, WRONG], ","),
        corner="Language",
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        bench.start(OURS, MODEL) as ours,
        bench.start(OURS.control(), MODEL) as control,
    ):
        parts = shares(data.librispeech(), bench.rounds)
        files = [join(part, Path(folder, f"{number}.wav"), LONGER_THAN) for number, part in enumerate(parts)]
        rounds = {"Clips": list(islice(cycle(shuffled(fleurs, 0)), bench.rounds)), "Long files": files}
        targets = [cost(ours, control, each, speeds, kind) for kind, each in rounds.items()]
        for language in () if bench.speed_only else sorted({clip.language for clip in fleurs}):
            joined = join((clip for clip in fleurs if clip.language == language), Path(folder, "joined.wav"))
            faults.rows[language] = counts(ours, joined, language)

    for column, measure in {OVER: "Cues over a limit", WRONG: "Words lost or doubled"}.items():
        count = sum(row[column] for row in faults.rows.values()) if faults.rows else None
        targets.append(Target(measure, count, "at most", 0, "{:,}"))
    return Report([speeds, faults, verdicts(targets)])


def cost(ours: Worker, control: Worker, rounds: Sequence[Clip], table: Table, kind: str) -> Target:
    turns = {
        PLAIN: partial(ours.turn, "texts"),
        SUBTITLES: partial(ours.turn, "subtitles"),
        PLAIN + CONTROL: partial(control.turn, "texts"),
    }
    arguments = [({clip.path: clip.language},) for clip in rounds]
    result = race(turns, arguments[0], arguments)
    table.put_speeds(kind, result, [clip.seconds for clip in rounds])
    slower = Comparison(result.ratio(PLAIN, SUBTITLES), result.control, PLAIN)
    return Target(f"{kind}: time for subtitles", slower, "at most", 1.15)


def counts(worker: Worker, file: Clip, language: str) -> dict[str, int]:
    log(f"checking the cues in {language}")
    [text], [srt] = (worker.call(method, {file.path: language}).value for method in ("texts", "subtitles"))
    cues, expected = list(parsed(srt)), words_of(text, language)
    shown = words_of(" ".join(line for cue in cues for line in cue.lines), language)
    over = sum(map(breaks_a_limit, cues, [*cues[1:], None]))
    return {CUES: len(cues), OVER: over, WORDS: len(expected), WRONG: metrics.edit_distance(expected, shown)}


def parsed(srt: str) -> Iterator[Cue]:
    for _, times, *lines in (block.split("\n") for block in srt.split("\n\n") if block):
        clocks = re.findall(r"(\d+):(\d+):(\d+),(\d+)", times)
        start, end = (((int(h) * 60 + int(m)) * 60 + int(s)) * 1000 + int(ms) for h, m, s, ms in clocks)
        yield Cue(start, end, lines)


def breaks_a_limit(cue: Cue, following: Cue | None) -> bool:
    widest = max(sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in line) for line in cue.lines)
    overlaps = following is not None and following.start < cue.end
    return widest > WIDTH or len(cue.lines) > LINES or not 0 < cue.end - cue.start <= MILLISECONDS or overlaps


def words_of(text: str, language: str) -> list[str]:
    return list("".join(text.split())) if language in ("ja", "zh") else text.split()
