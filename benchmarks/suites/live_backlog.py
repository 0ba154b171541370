"""Word errors of live recognition that has fallen far behind. Nothing is timed, and a round is a minute of audio."""

import tempfile
from pathlib import Path

from benchmarks import data
from benchmarks.harness import Bench
from benchmarks.recordings import join, shuffled
from benchmarks.remembered import reference
from benchmarks.report import Report, Table
from benchmarks.suites import live
from benchmarks.suites.live import ERRORS, OURS, WHOLE
from benchmarks.suites.speech import MODEL, NORMALISER, error_rate

ROUNDS = live.ROUNDS
ENGINES = [OURS]


def run(bench: Bench) -> Report:
    with (
        tempfile.TemporaryDirectory() as folder,
        bench.start(OURS, MODEL) as worker,
        reference(bench, NORMALISER, MODEL) as ask,
    ):
        file = join(shuffled(data.librispeech(), 0), Path(folder, "live.wav"), 60 * bench.rounds)
        [whole], (finals, _) = worker.call("transcribe", [file.path]).value, worker.call("listen", file.path, 0).value
        texts = {WHOLE: whole, "Live, all of it at once": "".join(each.text for each in finals)}
        rows = {row: {ERRORS: error_rate([file], [text], ask)} for row, text in texts.items()}
    return Report([Table(f"{MODEL}, on {file.seconds:.0f} s of LibriSpeech.", {ERRORS: ".2f"}, rows, "Input")])
