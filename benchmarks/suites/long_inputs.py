"""What a long input costs: memory for many sentences and for an hour of audio, and the turn after a long message."""

import statistics
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from benchmarks import data
from benchmarks import generators as g
from benchmarks.harness import Bench, Engine, log
from benchmarks.recordings import join
from benchmarks.report import Report, Target, verdicts
from benchmarks.suites import encoders, speech
from benchmarks.workloads import Corpus, Workload

ROUNDS = 5
CHATTER = Engine("modelyard-chat", "modelyard:Generator", {"precision": "fp32"})
ENGINES = [encoders.FP32, speech.OURS, CHATTER]

WHISPER = "openai/whisper-tiny"
SHORT_SENTENCES = 500
MESSAGE = Workload("A long message", 1, 1000, 1)


def run(bench: Bench) -> Report:
    measures = zip(ENGINES, (many_sentences, long_recording, second_turn), strict=True)
    return Report(
        [verdicts(target for engine, measure in measures if bench.selects(engine) for target in measure(bench))]
    )


def peak(bench: Bench, engine: Engine, model: str, *call: object) -> float:
    """Of a fresh process. One before it builds the graph, so that the build is no part of the peak."""
    with bench.start(engine, model):
        log(f"peak memory of {model}")
    with bench.start(engine, model) as worker:
        return worker.call(*call).peak_megabytes


def many_sentences(bench: Bench) -> Iterator[Target]:
    sentences = sorted(data.sentences_of(data.stsb()), key=len)[:SHORT_SENTENCES]
    few, many = (peak(bench, encoders.FP32, encoders.MINILM, "drain", sentences, n) for n in (10_000, 100_000))
    yield Target("MiniLM: peak memory for 100,000 sentences, over 10,000", many / few, "at most", 1.1)


def long_recording(bench: Bench) -> Iterator[Target]:
    with tempfile.TemporaryDirectory() as folder:
        files = (join(cycle(data.librispeech()), Path(folder, "long.wav"), 60 * minutes) for minutes in (6, 60))
        few, many = (peak(bench, speech.OURS, WHISPER, "transcribe", [file.path]) for file in files)
    yield Target("whisper-tiny: peak memory for 60 minutes, over 6", many / few, "at most", 1.1)


def second_turn(bench: Bench) -> Iterator[Target]:
    corpus = Corpus(g.SMALL)
    with bench.start(CHATTER, g.SMALL) as worker:
        chats = [(*corpus.prompts(MESSAGE), "Say that in one sentence.") for _ in range(1 + bench.rounds)]
        _warm_up, *rounds = (worker.call("two_turns", *chat).value for chat in chats)
    share = statistics.median(second / first for first, second in rounds)
    yield Target("SmolLM2-135M: wait for a second answer, over a first to 1,000 tokens", share, "at most", 0.1)
