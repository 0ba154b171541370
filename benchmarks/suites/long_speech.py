"""Word errors of whisper-base in long files. Nothing is timed, and a round is one order of the clips."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import data
from benchmarks.harness import Bench, log
from benchmarks.recordings import join, shuffled
from benchmarks.remembered import reference, remembered
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.speech import MODEL, NORMALISER, OURS, PLAIN, error_rate, transcripts

ROUNDS = 5
ENGINES = [OURS, PLAIN]
ALL = "All orders"


def run(bench: Bench) -> Report:
    clips = data.librispeech()
    orders = {f"Order {seed + 1}": shuffled(clips, seed) for seed in range(bench.rounds)}
    table = Table(
        f"{MODEL}, in word errors (%). Each order joins all {len(clips)} clips of LibriSpeech into one file of "
        f"{sum(clip.seconds for clip in clips) / 60:.0f} minutes.",
        dict.fromkeys([*orders, ALL], ".2f"),
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        bench.start_all(ENGINES, MODEL) as workers,
        reference(bench, NORMALISER, MODEL) as ask,
    ):
        for engine in filter(bench.selects, ENGINES):
            for column, order in orders.items():
                file, question = join(order, Path(folder, "long.wav")), [Path(clip.path).name for clip in order]
                texts = remembered(engine, MODEL, question, partial(transcripts, workers[engine.name], [file]))
                table.put(engine.name, column, errors := error_rate([file], texts, ask))
                log(f"{column}: {engine.name} has {errors:.2f}%")
            table.put(engine.name, ALL, sum(table.rows[engine.name].values()) / len(orders))

    excess = table.difference(ALL, OURS.name, PLAIN.name)
    return Report([table, verdicts([Target("Errors, less faster-whisper's", excess, "at most", 0, "{:+.2f}")])])
