"""An hour of live recognition against its first six minutes, on a simulated clock. A round is six minutes."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import Bench, log
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.live import MEDIAN, OURS, delays, recording

ROUNDS = 10
MODEL = "openai/whisper-tiny"
ENGINES = [OURS]

SECONDS, LATEST = 360, 10
FIRST, LAST, ALL = "The first round", "The last round", "All rounds"
MEMORY = "Peak memory so far (MB)"


def run(bench: Bench) -> Report:
    bench.threads = 1  # so that CPU time is the time that passes
    with tempfile.TemporaryDirectory() as folder:
        file, spoken = recording(bench, Path(folder), SECONDS)
        with bench.start(OURS, MODEL):  # building the graphs would set the peak
            log("listening")
        with bench.start(OURS, MODEL) as worker:
            finals = worker.call("simulate", file.path, bench.rounds).value

    found = []
    for start in (number * file.seconds for number in range(bench.rounds)):
        near = [each for each in finals if start <= each.time < start + file.seconds + LATEST]
        found.append(delays([(word, start + end) for word, end in spoken], near))
    first = max(each.peak_megabytes for each in finals if each.time <= file.seconds)
    table = Table(
        f"{MODEL} in int8, on one thread. A round is the same {file.seconds:.0f} s of LibriSpeech.",
        {MEDIAN: ".2f", MEMORY: ".0f"},
        {
            FIRST: {MEDIAN: statistics.median(found[0]), MEMORY: first},
            LAST: {MEDIAN: statistics.median(found[-1])},
            ALL: {MEDIAN: statistics.median(n for each in found for n in each), MEMORY: finals[-1].peak_megabytes},
        },
        "Part",
    )
    targets = [
        Target("Memory, over the first round's", table.ratio(MEMORY, ALL, FIRST), "at most", 1.1),
        Target("Delay, over the first round's", table.ratio(MEDIAN, ALL, FIRST), "at most", 1.1),
        Target("Delay in the last round, over the first's", table.ratio(MEDIAN, LAST, FIRST), "at most", 1.1),
    ]
    return Report([table, verdicts(targets)])
