"""whisper-tiny and whisper-base on LibriSpeech: clips, long files, word timestamps and memory."""

import difflib
import math
import statistics
import tempfile
import wave
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path

import av

from benchmarks import data, metrics
from benchmarks.data import Clip
from benchmarks.engines import Word
from benchmarks.harness import Bench, Engine, Worker, log, race
from benchmarks.limits import Limits
from benchmarks.report import Table, Target, verdicts

MODELS = ("openai/whisper-tiny", "openai/whisper-base")
PRECISIONS = {"fp32": "float32", "int8": "int8"}  # ours, to CTranslate2's

OURS = {name: Engine(f"modelyard-{name}", "modelyard:Transcriber", {"precision": name}) for name in PRECISIONS}
PLAIN = {
    name: Engine(f"faster-whisper-{name}", "faster_whisper:Transcriber", {"precision": theirs})
    for name, theirs in PRECISIONS.items()
}
BATCHED = {
    name: Engine(f"{plain.name}-batched", plain.adapter, {**plain.options, "batched": True})
    for name, plain in PLAIN.items()
}
REFERENCE = Engine("transformers", "transformers:Transcriber")
NORMALISER = Engine("normaliser", "transformers:Normaliser")
TIMED = [*OURS.values(), *PLAIN.values(), *BATCHED.values()]
ENGINES = [*TIMED, REFERENCE]

RATE = 16_000
SAMPLE_STRIDE = 8  # for tokens and word timestamps
FEW_MINUTES, MANY_MINUTES = 6, 60
TOLERANCE = 0.5  # points of word error rate

SPEED, ERRORS, MEMORY = "Seconds of audio a second", "Word error rate (%)", "Peak memory (MB)"
SAME, DISTANCE = "Same tokens as transformers (%)", "Median distance to faster-whisper's word times (ms)"


def run(bench: Bench) -> list[Table]:
    clips = data.librispeech()
    rounds = min(bench.rounds, len(clips))
    shares = [clips[len(clips) * n // rounds : len(clips) * (n + 1) // rounds] for n in range(rounds)]
    tables, targets = [], []
    with tempfile.TemporaryDirectory() as folder, bench.start(NORMALISER, MODELS[0]) as normaliser:
        joined = [[join(share, Path(folder, f"{number}.wav"))] for number, share in enumerate(shares)]
        for model in MODELS:
            with bench.start_all(TIMED, model) as workers:
                plain = {name: worker for name, worker in workers.items() if not name.endswith("batched")}
                caption = f"{model} on {len(clips)} LibriSpeech clips, one at a time; each round takes its own share."
                short = measure(caption, plain, shares, clips[0], normaliser)
                caption = f"{model} on the same clips, joined into one file for each round."
                long = measure(caption, workers, joined, clips[0], normaliser)
                fidelity = measure_fidelity(bench, model, workers, clips[::SAMPLE_STRIDE])
            tables += [short, long, shares_of_limit(bench, model, short, long, clips, joined), fidelity]
            targets += model_targets(model.partition("/")[2], short, long, fidelity)
        memory = measure_memory(bench, clips, Path(folder, "repeated.wav"))
    growth = memory.ratio(MEMORY, str(MANY_MINUTES), str(FEW_MINUTES))
    targets.append(
        Target(f"Peak memory for {MANY_MINUTES} minutes, over that for {FEW_MINUTES}", growth, "at most", 1.1)
    )
    return [*tables, memory, verdicts(targets)]


def join(clips: Iterable[Clip], path: Path, seconds: float = float("inf")) -> Clip:
    """Write the clips end to end, until they run out or `seconds` have passed. LibriSpeech is 16-bit mono."""
    texts = []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for clip in clips:
            if file.tell() >= seconds * RATE:
                break
            with av.open(clip.path) as container:
                file.writeframes(b"".join(frame.to_ndarray().tobytes() for frame in container.decode(audio=0)))
            texts.append(clip.text)
        return Clip(str(path), file.tell() / RATE, " ".join(texts))


def measure(
    caption: str, workers: dict[str, Worker], shares: Sequence[list[Clip]], warm_up: Clip, normaliser: Worker
) -> Table:
    table = Table(caption, {SPEED: ".1f", ERRORS: ".2f"})
    results = race(workers, "transcribe", ([warm_up.path],), [([clip.path for clip in share],) for share in shares])
    references = normaliser.call("words", [clip.text for share in shares for clip in share]).value
    for name, replies in results.items():
        lengths = (sum(clip.seconds for clip in share) for share in shares)
        table.put(name, SPEED, statistics.median(n / reply.seconds for n, reply in zip(lengths, replies, strict=True)))
        transcripts = normaliser.call("words", [text for reply in replies for text in reply.value]).value
        table.put(name, ERRORS, metrics.word_error_rate(references, transcripts))
    return table


def shares_of_limit(
    bench: Bench, model: str, short: Table, long: Table, clips: list[Clip], joined: Sequence[list[Clip]]
) -> Table:
    limits = Limits(bench, model)
    kinds = {"Clips": (short, clips), "Long files": (long, [file for share in joined for file in share])}
    table = limits.table(list(kinds))
    for column, (speeds, files) in kinds.items():
        windows, seconds = sum(math.ceil(file.seconds / 30) for file in files), sum(file.seconds for file in files)
        for precision, engine in OURS.items():
            if speed := speeds.get(engine.name, SPEED):
                table.put(engine.name, column, limits.encoding(precision, windows) * speed / seconds)
    return table


def measure_fidelity(bench: Bench, model: str, workers: dict[str, Worker], clips: list[Clip]) -> Table:
    table = Table(f"{model} in fp32, on {len(clips)} of the clips.", {SAME: ".0f", DISTANCE: ".0f"})
    name = OURS["fp32"].name
    ours, peer = workers.get(name), workers.get(PLAIN["fp32"].name)
    if ours and bench.selects(REFERENCE):
        log("comparing tokens")
        with bench.start(REFERENCE, model) as reference:
            same = [ours.call("tokens", clip.path).value == reference.call("tokens", clip.path).value for clip in clips]
        table.put(name, SAME, 100 * statistics.mean(same))
    if ours and peer:
        log("comparing word timestamps")
        pairs = [(ours.call("words", clip.path).value, peer.call("words", clip.path).value) for clip in clips]
        table.put(name, DISTANCE, 1000 * statistics.median(each for pair in pairs for each in distances(*pair)))
    return table


def distances(ours: list[Word], theirs: list[Word]) -> Iterator[float]:
    """Between the starts, and between the ends, of the words that both wrote."""
    matcher = difflib.SequenceMatcher(None, [word.text for word in ours], [word.text for word in theirs], False)
    for here, there, count in matcher.get_matching_blocks():
        for a, b in zip(ours[here : here + count], theirs[there : there + count], strict=True):
            yield from (abs(a.start - b.start), abs(a.end - b.end))


def measure_memory(bench: Bench, clips: list[Clip], path: Path) -> Table:
    """Runs last, so that building the graphs is no part of either peak."""
    caption = f"modelyard with {MODELS[0]} in int8, on the clips over and over, in a fresh process for each row."
    table = Table(caption, {MEMORY: ".0f"}, corner="Minutes")
    if bench.selects(OURS["int8"]):
        for minutes in (FEW_MINUTES, MANY_MINUTES):
            log(f"transcribing {minutes} minutes")
            recording = join(cycle(clips), path, 60 * minutes)
            with bench.start(OURS["int8"], MODELS[0]) as worker:
                table.put(str(minutes), MEMORY, worker.call("transcribe", [recording.path]).peak_megabytes)
    return table


def model_targets(model: str, short: Table, long: Table, fidelity: Table) -> Iterator[Target]:
    for kind, table, modes, bound in (("clips", short, [PLAIN], 1.4), ("long files", long, [PLAIN, BATCHED], 1.3)):
        for precision, ours in OURS.items():
            label, peers = f"{model}, {kind}, {precision}", [mode[precision].name for mode in modes]
            speed, errors = table.ratio(SPEED, ours.name, *peers), excess(table, ours.name, peers[0])
            yield Target(f"{label}: speed over faster-whisper's", speed, "at least", bound)
            yield Target(f"{label}: word error rate less faster-whisper's", errors, "at most", TOLERANCE, "{:+.2f}")

        # Against every precision and mode whose quality is near that of faster-whisper's plain fp32.
        label, ours, exact = f"{model}, {kind}, int8", OURS["int8"].name, PLAIN["fp32"].name
        peers = [engine.name for mode in modes for engine in mode.values()]
        good = [peer for peer in peers if (excess(table, peer, exact) or 0) <= TOLERANCE]
        yield Target(f"{label}: speed over the fastest good peer", table.ratio(SPEED, ours, *good), "at least", 1.6)
        errors = excess(table, ours, exact)
        yield Target(f"{label}: word error rate less faster-whisper's in fp32", errors, "at most", TOLERANCE, "{:+.2f}")
    yield Target(f"{model}: {SAME}", fidelity.get(OURS["fp32"].name, SAME), "at least", 100, "{:.0f}")
    yield Target(f"{model}: {DISTANCE}", fidelity.get(OURS["fp32"].name, DISTANCE), "below", 60, "{:.0f}")


def excess(table: Table, row: str, other: str) -> float | None:
    figures = table.get(row, ERRORS), table.get(other, ERRORS)
    return None if None in figures else figures[0] - figures[1]
