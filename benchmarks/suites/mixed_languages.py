"""whisper-base on clips in four languages, joined. Nothing is timed, and a round is one order of the clips."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data, metrics
from benchmarks.data import Clip
from benchmarks.harness import Bench, Worker, log
from benchmarks.recordings import join, shuffled
from benchmarks.remembered import remembered
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.speech import MODEL, OURS, PLAIN

ROUNDS = 4
ENGINES = [OURS, PLAIN]
LANGUAGES = ("en", "de", "es", "fr")

ALONE, JOINED, THEIRS = f"{OURS.name}, each clip alone", f"{OURS.name}, multilingual", f"{PLAIN.name}, multilingual"
ERRORS, RIGHT = "Word errors (%)", "Speech in the right language (%)"

Result = dict[str, Any]


def run(bench: Bench) -> Report:
    clips = [clip for clip in data.fleurs() if clip.language in LANGUAGES]
    orders = [shuffled(clips, seed) for seed in range(bench.rounds)]
    table = Table(
        f"{MODEL}, on {len(clips)} clips of FLEURS in English, German, Spanish and French, joined in {len(orders)} "
        "orders. A clip alone is given its language.",
        {ERRORS: ".1f", RIGHT: ".1f"},
    )
    with tempfile.TemporaryDirectory() as folder, bench.start_all(ENGINES, MODEL) as workers:
        files = [join(order, Path(folder, f"{number}.wav")) for number, order in enumerate(orders)]
        if ours := workers.get(OURS.name):
            alone = {clip: result_of(ours, clip, language=clip.language, timestamps="word") for clip in clips}
            joined = [result_of(ours, file, language="auto", multilingual=True) for file in files]
            table.put(ALONE, ERRORS, error_rate(clips, [result["text"] for result in alone.values()]))
            table.put(JOINED, ERRORS, error_rate(files, [result["text"] for result in joined]))
            words = [word for pair in zip(orders, joined, strict=True) for word in judged(*pair, alone)]
            table.put(JOINED, RIGHT, 100 * sum(time for time, right in words if right) / sum(time for time, _ in words))
        if theirs := workers.get(PLAIN.name):
            texts = [multilingual_text(theirs, *pair) for pair in zip(orders, files, strict=True)]
            table.put(THEIRS, ERRORS, error_rate(files, texts))

    over_alone, over_theirs = (table.difference(ERRORS, JOINED, other) for other in (ALONE, THEIRS))
    targets = [
        Target("Speech in the right language", table.get(JOINED, RIGHT), "at least", 95, "{:.1f}%"),
        Target("Errors, less those of the clips alone", over_alone, "at most", 3, "{:+.1f}"),
        Target("Errors, less faster-whisper's", over_theirs, "below", 0, "{:+.1f}"),
    ]
    return Report([table, verdicts(targets)])


def result_of(worker: Worker, clip: Clip, **options: object) -> Result:
    log(f"transcribing {Path(clip.path).name}")
    return worker.call("result", clip.path, options).value


def multilingual_text(worker: Worker, order: Sequence[Clip], file: Clip) -> str:
    settings = {"language": None, "multilingual": True}
    question = [settings, [Path(clip.path).name for clip in order]]
    return remembered(PLAIN, MODEL, question, lambda: worker.call("transcribe", [file.path], settings).value[0])


def judged(order: Sequence[Clip], joined: Result, alone: dict[Clip, Result]) -> Iterator[tuple[float, bool]]:
    """Each word of the clips alone: its seconds, and whether a segment of the right language covers its middle."""
    offset = 0.0
    for clip in order:
        own = [(each["start"], each["end"]) for each in joined["segments"] if each["language"] == clip.language]
        for word in (word for segment in alone[clip]["segments"] for word in segment["words"]):
            middle = offset + (word["start"] + word["end"]) / 2
            yield word["end"] - word["start"], any(start <= middle <= end for start, end in own)
        offset += alone[clip]["duration"]


def error_rate(clips: Sequence[Clip], texts: Sequence[str]) -> float:
    words = partial(re.findall, r"\w+")
    return metrics.word_error_rate(
        [words(clip.text.casefold()) for clip in clips], [words(t.casefold()) for t in texts]
    )
