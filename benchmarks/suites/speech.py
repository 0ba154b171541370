"""whisper-base in int8 on LibriSpeech: clips, and long files."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data, metrics
from benchmarks.data import Clip
from benchmarks.harness import Bench, Engine, Worker, log, turns
from benchmarks.races import Race, race
from benchmarks.recordings import join
from benchmarks.remembered import reference, remembered
from benchmarks.report import Report, Table, Target, leads, verdicts

ROUNDS = 5
MODEL = "openai/whisper-base"
OURS = Engine("modelyard-int8", "modelyard:Transcriber", {"precision": "int8"})
PLAIN = Engine("faster-whisper-int8", "faster_whisper:Transcriber", {"precision": "int8"})
BATCHED = Engine("faster-whisper-int8-batched", PLAIN.adapter, {**PLAIN.options, "batched": True})
WHISPER_CPP = Engine("whisper.cpp-q8_0", "whisper_cpp:Transcriber", {"precision": "Q8_0"})
NORMALISER = Engine("normaliser", "transformers:Normaliser")
ENGINES = [OURS, PLAIN, OURS.control(), WHISPER_CPP, BATCHED]

CLIPS_PER_ROUND = 3
TOLERANCE = 0.5  # points of word error rate
CLIPS, LONG = "Clips", "Long files"
ERRORS = {CLIPS: "Errors in clips (%)", LONG: "Errors in long files (%)"}


def run(bench: Bench) -> Report:
    clips = data.librispeech()
    bench.rounds = min(bench.rounds, len(clips) // CLIPS_PER_ROUND)
    sample = clips[:: len(clips) // (bench.rounds * CLIPS_PER_ROUND)][: bench.rounds * CLIPS_PER_ROUND]
    table = Table(
        f"{MODEL}, in seconds of audio a second. A round is {CLIPS_PER_ROUND} clips, one at a time, or one long file. "
        f"The long files hold all {len(clips)} clips, and both word error rates are over all of them.",
        {CLIPS: ".1f", LONG: ".1f", **dict.fromkeys(ERRORS.values(), ".2f")},
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        bench.start_all(ENGINES, MODEL) as workers,
        reference(bench, NORMALISER, MODEL) as ask,
    ):
        files = [join(share, Path(folder, f"{n}.wav")) for n, share in enumerate(shares(clips, bench.rounds))]
        unbatched = {name: worker for name, worker in workers.items() if name != BATCHED.name}
        races = {
            CLIPS: measure(unbatched, shares(sample, bench.rounds), clips[0], table, CLIPS),
            LONG: measure(workers, [[file] for file in files], clips[0], table, LONG),
        }
        for engine in filter(bench.selects, () if bench.speed_only else (OURS, PLAIN, WHISPER_CPP, BATCHED)):
            texts = [reply.value[0] for reply in races[LONG].replies[engine.name]]
            table.put(engine.name, ERRORS[LONG], error_rate(files, texts, ask))
            if engine in (OURS, PLAIN):
                question = [(Path(clip.path).name, clip.seconds) for clip in clips]
                texts = remembered(engine, MODEL, question, partial(transcripts, workers[engine.name], clips))
                table.put(engine.name, ERRORS[CLIPS], error_rate(clips, texts, ask))

    peers = {kind: [*faster_whispers(table, kind), WHISPER_CPP.name] for kind in races}
    jobs = {f"whisper-base, int8, {kind.lower()}": races[kind].compare(OURS.name, peers[kind]) for kind in races}
    return Report([table, verdicts(targets(table, races))], [leads(jobs)])


def shares(clips: list[Clip], count: int) -> list[list[Clip]]:
    return [clips[len(clips) * n // count : len(clips) * (n + 1) // count] for n in range(count)]


def measure(
    workers: Mapping[str, Worker], rounds: Sequence[list[Clip]], warm_up: Clip, table: Table, kind: str
) -> Race:
    log(kind)
    result = race(turns(workers, "transcribe"), ([warm_up.path],), [([clip.path for clip in each],) for each in rounds])
    table.put_speeds(kind, result, [sum(clip.seconds for clip in each) for each in rounds])
    return result


def transcripts(worker: Worker, clips: list[Clip]) -> list[str]:
    log("transcribing every clip")
    return worker.call("transcribe", [clip.path for clip in clips]).value


def error_rate(clips: list[Clip], texts: list[str], ask: Callable[..., Any]) -> float:
    return metrics.word_error_rate(ask("words", [clip.text for clip in clips]), ask("words", texts))


def excess(table: Table, kind: str, engine: Engine) -> float | None:
    """Its word error rate, less faster-whisper's."""
    return table.difference(ERRORS[kind], engine.name, PLAIN.name)


def faster_whispers(table: Table, kind: str) -> list[str]:
    """The batched mode is a rival unless it is known to make more errors."""
    return [engine.name for engine in (PLAIN, BATCHED) if (excess(table, kind, engine) or 0) <= TOLERANCE]


def targets(table: Table, races: Mapping[str, Race]) -> Iterator[Target]:
    for kind, result in races.items():
        yield Target(f"{kind}: speed", result.compare(OURS.name, faster_whispers(table, kind)), "at least", 2.7)
        yield Target(f"{kind}: speed over whisper.cpp", result.compare(OURS.name, [WHISPER_CPP.name]), "at least", 1)
        yield Target(
            f"{kind}: errors, less faster-whisper's", excess(table, kind, OURS), "at most", TOLERANCE, "{:+.2f}"
        )
