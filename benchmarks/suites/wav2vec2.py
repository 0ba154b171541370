"""wav2vec2-base-960h on LibriSpeech, beside transformers."""

from functools import partial
from pathlib import Path

from benchmarks import data, metrics
from benchmarks.harness import Bench, Engine
from benchmarks.remembered import remembered
from benchmarks.report import Report, Table, Target, leads, verdicts
from benchmarks.suites.speech import CLIPS, CLIPS_PER_ROUND, measure, shares, transcripts

ROUNDS = 5
MODEL = "facebook/wav2vec2-base-960h"
FP32 = Engine("modelyard-fp32", "modelyard:CtcTranscriber", {"precision": "fp32"})
INT8 = Engine("modelyard-int8", FP32.adapter, {"precision": "int8"})
TRANSFORMERS = Engine("transformers-fp32", "transformers:CtcTranscriber")
ENGINES = [FP32, TRANSFORMERS, INT8, FP32.control()]

ERRORS, SAME = "Errors (%)", "Same text"


def run(bench: Bench) -> Report:
    clips = data.librispeech()
    bench.rounds = min(bench.rounds, len(clips) // CLIPS_PER_ROUND)
    table = Table(
        f"{MODEL}, in seconds of audio a second. A round is {CLIPS_PER_ROUND} clips, one at a time. "
        f"Word errors and texts are over all {len(clips)} clips.",
        {CLIPS: ".1f", ERRORS: ".2f", SAME: ""},
    )
    texts = {}
    with bench.start_all(ENGINES, MODEL) as workers:
        sample = data.spread(clips, bench.rounds * CLIPS_PER_ROUND)
        race = measure(workers, shares(sample, bench.rounds), clips[0], table, CLIPS)
        for engine in filter(bench.selects, () if bench.speed_only else (TRANSFORMERS, FP32, INT8)):
            question = [(Path(clip.path).name, clip.seconds) for clip in clips]
            texts[engine.name] = remembered(engine, MODEL, question, partial(transcripts, workers[engine.name], clips))

    said, expected = [clip.text.upper().split() for clip in clips], texts.get(TRANSFORMERS.name)
    for name, own in texts.items():
        table.put(name, ERRORS, metrics.word_error_rate(said, [text.split() for text in own]))
        if expected and own is not expected:
            table.put(name, SAME, metrics.agreement(expected, own))
    differing = sum(map(str.__ne__, expected, texts[FP32.name])) if expected and FP32.name in texts else None
    speeds = {each.options["precision"]: race.compare(each.name, [TRANSFORMERS.name]) for each in (FP32, INT8)}
    excess = table.difference(ERRORS, INT8.name, TRANSFORMERS.name)
    targets = [
        Target("fp32: speed", speeds["fp32"], "at least", 1.3),
        Target("int8: speed", speeds["int8"], "at least", 2.5),
        Target("fp32: texts that differ from transformers'", differing, "at most", 0, "{}"),
        Target("int8: errors, less transformers'", excess, "at most", 0.3, "{:+.2f}"),
    ]
    return Report([table, verdicts(targets)], [leads({f"wav2vec2-base, {key}": each for key, each in speeds.items()})])
