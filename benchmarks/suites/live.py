"""Live recognition with whisper-base in int8, fed in real time. A round is a minute of audio."""

import difflib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.data import Clip
from benchmarks.engines import Final
from benchmarks.harness import Bench, Engine, log
from benchmarks.recordings import join, shuffled
from benchmarks.remembered import reference
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites import wav2vec2
from benchmarks.suites.speech import MODEL, NORMALISER, error_rate

ROUNDS = 4
OURS = Engine("modelyard-int8", "modelyard_live:Listener", {"precision": "int8"})
ENGINES = [OURS]

WHOLE, LIVE = "The whole file", "Live, in real time"
ERRORS, MEDIAN, SLOW, CORES = "Errors (%)", "Median delay (s)", "90th percentile (s)", "Busy cores"

Spoken = Sequence[tuple[str, float]]  # each word, and when it ends


def run(bench: Bench) -> Report:
    with (
        tempfile.TemporaryDirectory() as folder,
        bench.start(OURS, MODEL) as worker,
        reference(bench, NORMALISER, MODEL) as ask,
    ):
        file, spoken = recording(bench, Path(folder), 60 * bench.rounds)
        texts = {WHOLE: worker.call("transcribe", [file.path]).value[0]}
        log("listening")
        finals, used = worker.call("listen", file.path, 1).value
        texts[LIVE] = "".join(each.text for each in finals)
        found = delays(spoken, finals)
        table = Table(
            f"{MODEL}, on {file.seconds:.0f} s of LibriSpeech. Delays are of {len(found)} of its {len(spoken)} words.",
            {ERRORS: ".2f", MEDIAN: ".2f", SLOW: ".2f", CORES: ".2f"},
            corner="Input",
        )
        for row, text in texts.items():
            table.put(row, ERRORS, error_rate([file], [text], ask))
    table.rows[LIVE] |= {MEDIAN: np.median(found), SLOW: np.percentile(found, 90), CORES: used / file.seconds}
    targets = [
        Target("Median delay", table.get(LIVE, MEDIAN), "at most", 2.5, "{:.2f} s"),
        Target("Errors, less the whole file's", table.difference(ERRORS, LIVE, WHOLE), "at most", 3, "{:+.2f}"),
    ]
    return Report([table, verdicts(targets)])


def recording(bench: Bench, folder: Path, seconds: float) -> tuple[Clip, Spoken]:
    """Joined clips, and their words. Those are timed by wav2vec2, which owes nothing to Whisper's alignment."""
    file = join(shuffled(data.librispeech(), 0), folder / "live.wav", seconds)
    with bench.start(wav2vec2.INT8, wav2vec2.MODEL) as worker:
        segments = worker.call("result", file.path, {"timestamps": "word"}).value["segments"]
    return file, [(word["word"], word["end"]) for segment in segments for word in segment["words"]]


def delays(spoken: Spoken, finals: Sequence[Final]) -> list[float]:
    """From each word's end until it was final, for the words that both sides have."""
    written = [(word, final.time) for final in finals for word in final.text.split()]
    plain = ([re.sub(r"\W", "", word).casefold() for word, _ in side] for side in (spoken, written))
    blocks = difflib.SequenceMatcher(None, *plain, autojunk=False).get_matching_blocks()
    return [written[b + n][1] - spoken[a + n][1] for a, b, size in blocks for n in range(size)]
