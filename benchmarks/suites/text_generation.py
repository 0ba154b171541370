"""SmolLM2-135M: speed, the cost of quantisation, start-up time and memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks import generators as g
from benchmarks.generators import EIGHT, INT4, INT8, KL, LONG, MODEL, NO_DRAFTS, ONE, OURS, REFERENCE, Corpus
from benchmarks.harness import PAUSE_SECONDS, Bench, log
from benchmarks.report import Table, Target, verdicts

ENGINES = [OURS, NO_DRAFTS, INT8, INT4, REFERENCE, *g.FP32_PEERS, *g.ROUNDED_PEERS]

START, MEMORY = "Start to first token (s)", "Peak memory (MB)"
FIRST_LOAD = f"{OURS.name}, first load"
HEAVY_MODULES = {"onnxruntime", "av", "huggingface_hub", "modelscope_hub", "torch", "transformers"}


def run(bench: Bench) -> list[Table]:
    corpus = Corpus()
    speed = g.speed_table(
        f"{MODEL}, greedy, in tokens a second with the prompt's time included. *{g.SAME}* counts the continuations "
        f"that equal transformers'. *{KL}* is from transformers' fp32 distribution, on "
        f"{g.KL_WINDOWS} windows of {g.KL_WINDOW_TOKENS} tokens of WikiText-2."
    )
    with bench.start_all(ENGINES, MODEL) as workers:
        g.measure_speed(bench, workers, corpus, speed)
        g.measure_divergence(workers, corpus, speed)
    shares, start = g.shares_of_limit(bench, MODEL, [OURS, NO_DRAFTS, INT8, INT4], speed), measure_start(bench, corpus)
    return [speed, shares, start, verdicts(targets(speed, start))]


def measure_start(bench: Bench, corpus: Corpus) -> Table:
    """Runs after the other measures, which leave the weights downloaded, the graph cached and bytecode compiled."""
    table = Table(
        "Fresh processes, offline, with the weights downloaded. A first load also builds the graph. "
        f"Memory is the peak resident size after {ONE.name}.",
        {START: ".2f", MEMORY: ".0f"},
    )
    prompts = corpus.prompts(ONE)
    seconds = defaultdict(list)
    for number in range(1, bench.rounds + 1):
        for name, engine in ((OURS.name, OURS), (FIRST_LOAD, OURS), (REFERENCE.name, REFERENCE)):
            if not bench.selects(engine):
                continue
            os.sync()
            time.sleep(PAUSE_SECONDS)
            with tempfile.TemporaryDirectory() as empty:
                cache = {"MODELYARD_CACHE": empty} if name == FIRST_LOAD else {}
                started = time.perf_counter()
                with bench.start(engine, MODEL, HF_HUB_OFFLINE="1", **cache) as worker:
                    worker.call("generate", prompts, 1)
                    seconds[name].append(time.perf_counter() - started)
                    if number == 1:  # memory hardly varies, so once is enough
                        table.put(name, MEMORY, worker.call("generate", prompts, ONE.new_tokens).peak_megabytes)
            log(f"start, round {number}: {name} took {seconds[name][-1]:.2f} s")
    for name, values in seconds.items():
        table.put(name, START, statistics.median(values))
    return table


def heavy_imports() -> set[str]:
    command = [sys.executable, "-P", "-c", "import sys, modelyard; print(*sys.modules)"]
    return HEAVY_MODULES.intersection(subprocess.check_output(command, text=True).split())


def targets(speed: Table, start: Table) -> list[Target]:
    def one_stream(peer: str, bound: float, ours: str = OURS.name) -> Target:
        return Target(f"One stream: {ours} over {peer}", speed.ratio(ONE.name, ours, peer), "at least", bound)

    def int8_over_rivals(label: str, column: str, bound: float) -> Target:
        ratio = speed.ratio(column, INT8.name, *g.rivals_of_int8(speed))
        return Target(f"{label}: {INT8.name} over the fastest peer of its quality", ratio, "at least", bound)

    def over_reference(column: str, row: str) -> float | None:
        return start.ratio(column, row, REFERENCE.name)

    eight_streams = speed.ratio(EIGHT.name, OURS.name, *(peer.name for peer in (REFERENCE, *g.FP32_PEERS)))
    return [
        one_stream(REFERENCE.name, 2.7),
        one_stream("ctranslate2-fp32", 1.3),
        one_stream("onnxruntime-genai-fp32", 1.3),
        one_stream("llama.cpp-f32", 0.95),
        Target(f"Eight streams: {OURS.name} over the fastest fp32 peer", eight_streams, "at least", 1.25),
        one_stream("ctranslate2-int8", 1.7, ours="modelyard-int8"),
        int8_over_rivals("Eight streams", EIGHT.name, 1.2),
        int8_over_rivals("Long prompt", LONG.name, 1.05),
        Target("KL of modelyard-int8", speed.get("modelyard-int8", KL), "at most", 0.01, "{:.4f}"),
        Target("Start with the graph cached, over transformers'", over_reference(START, OURS.name), "at most", 0.2),
        Target("First load, over transformers' start", over_reference(START, FIRST_LOAD), "at most", 1),
        Target("Peak memory, over transformers'", over_reference(MEMORY, OURS.name), "below", 1),
        Target(
            "Runtime, audio and hub libraries that `import modelyard` loads", len(heavy_imports()), "at most", 0, "{}"
        ),
    ]
