"""SmolLM2-135M: speed, the cost of quantisation, start-up time and memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import data, metrics
from benchmarks.engines import Completion
from benchmarks.harness import PAUSE_SECONDS, Bench, Engine, Worker, log, race
from benchmarks.report import Table, Target, verdicts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

OURS = Engine("modelyard-fp32", "modelyard:Generator", {"precision": "fp32"})
NO_DRAFTS = Engine(
    "modelyard-fp32-no-drafts", "modelyard:Generator", {"precision": "fp32", "prompt_lookup_num_tokens": 0}
)
REFERENCE = Engine("transformers-fp32", "transformers:Generator")
FP32_PEERS = [
    REFERENCE,
    Engine("onnxruntime-genai-fp32", "onnxruntime_genai:Generator"),
    Engine("ctranslate2-fp32", "ctranslate2:Generator", {"precision": "float32"}),
    Engine("llama.cpp-f32", "llama_cpp:Generator", {"precision": "F32"}),
]
QUANTISED = [
    Engine("modelyard-int8", "modelyard:Generator", {"precision": "int8"}),
    Engine("ctranslate2-int8", "ctranslate2:Generator", {"precision": "int8"}),
    Engine("llama.cpp-q8_0", "llama_cpp:Generator", {"precision": "Q8_0"}),
    Engine("modelyard-int4", "modelyard:Generator", {"precision": "int4"}),
    Engine("llama.cpp-q4_0", "llama_cpp:Generator", {"precision": "Q4_0"}),
]
ENGINES = [OURS, NO_DRAFTS, *FP32_PEERS, *QUANTISED]


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        """A workload that stops at its first token measures the reading of the prompt."""
        return self.streams * (self.new_tokens if self.new_tokens > 1 else self.prompt_tokens)

    def check(self, engine: str, completions: list[Completion]) -> None:
        sizes = [(completion.prompt_tokens, len(completion.token_ids)) for completion in completions]
        if sizes != [(self.prompt_tokens, self.new_tokens)] * self.streams:
            sys.exit(f"{engine} did not do the work of {self.name}: its tokens in and out were {sizes}")


ONE = Workload("1 x (32 in, 64 out)", 1, 32, 64)
EIGHT = Workload("8 x (32 in, 32 out)", 8, 32, 32)
LONG = Workload("512-token prompt", 1, 512, 1)
KL_WINDOWS, KL_WINDOW_TOKENS = 4, 512

SAME, KL = "Same tokens", "KL"
START, MEMORY = "Start to first token (s)", "Peak memory (MB)"
FIRST_LOAD = f"{OURS.name}, first load"
HEAVY_MODULES = {"onnxruntime", "av", "huggingface_hub", "modelscope_hub", "torch", "transformers"}


class Corpus:
    """WikiText-2, handed out as prompts that never repeat, so that no engine gains from a prefix cache."""

    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.token_ids: list[int] = self._tokenizer.encode(data.wikitext()).ids
        self._unread = iter(self.token_ids)

    def prompts(self, workload: Workload) -> list[str]:
        return [self._prompt(workload.prompt_tokens) for _ in range(workload.streams)]

    def _prompt(self, length: int) -> str:
        while len(token_ids := list(islice(self._unread, length))) == length:
            text = self._tokenizer.decode(token_ids)
            if self._tokenizer.encode(text).ids == token_ids:  # a cut inside a character does not come back
                return text
        sys.exit("The text has run out of prompts: ask for fewer rounds")


def run(bench: Bench) -> list[Table]:
    corpus = Corpus()
    with bench.start_all(ENGINES, MODEL) as workers:
        speed = measure_speed(bench, workers, corpus)
        for name, divergence in measure_divergence(workers, corpus).items():
            speed.put(name, KL, divergence)
    start = measure_start(bench, corpus)
    return [speed, start, verdicts(targets(speed, start))]


def measure_speed(bench: Bench, workers: Mapping[str, Worker], corpus: Corpus) -> Table:
    table = Table(
        f"{MODEL}, greedy, in tokens a second with the prompt's time included. *{SAME}* counts the continuations "
        f"that equal transformers'. *{KL}* is from transformers' fp32 distribution, on "
        f"{KL_WINDOWS} windows of {KL_WINDOW_TOKENS} tokens of WikiText-2.",
        {ONE.name: ".1f", EIGHT.name: ".1f", LONG.name: ".0f", SAME: "", KL: ".4f"},
    )
    continuations = defaultdict(list)
    for workload in (ONE, EIGHT, LONG):
        log(workload.name)
        warm_up = (corpus.prompts(workload), min(workload.new_tokens, 4))
        rounds = [(corpus.prompts(workload), workload.new_tokens) for _ in range(bench.rounds)]
        for name, replies in race(workers, "generate", warm_up, rounds).items():
            for reply in replies:
                workload.check(name, reply.value)
                continuations[name] += [completion.token_ids for completion in reply.value]
            table.put(name, workload.name, metrics.rate(workload.counted_tokens, replies))

    if REFERENCE.name in workers:
        for name in workers:
            table.put(name, SAME, metrics.agreement(continuations[REFERENCE.name], continuations[name]))
    return table


def measure_divergence(workers: Mapping[str, Worker], corpus: Corpus) -> dict[str, float]:
    divergences: dict[str, list[float]] = {engine.name: [] for engine in QUANTISED if engine.name in workers}
    if not divergences or REFERENCE.name not in workers:
        return {}
    for number in range(KL_WINDOWS):
        log(f"KL, window {number + 1}")
        window = corpus.token_ids[number * KL_WINDOW_TOKENS : (number + 1) * KL_WINDOW_TOKENS]
        expected = metrics.log_softmax(workers[REFERENCE.name].call("logits", window).value)
        for name, values in divergences.items():
            actual = metrics.log_softmax(workers[name].call("logits", window).value)
            values.append(metrics.kl_divergence(expected, actual))
    return {name: statistics.fmean(values) for name, values in divergences.items()}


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

    def over_reference(column: str, row: str) -> float | None:
        return start.ratio(column, row, REFERENCE.name)

    eight_streams = speed.ratio(EIGHT.name, OURS.name, *(peer.name for peer in FP32_PEERS))
    return [
        one_stream(REFERENCE.name, 2.7),
        one_stream("ctranslate2-fp32", 1.3),
        one_stream("onnxruntime-genai-fp32", 1.3),
        one_stream("llama.cpp-f32", 0.95),
        Target(f"Eight streams: {OURS.name} over the fastest fp32 peer", eight_streams, "at least", 1.25),
        one_stream("ctranslate2-int8", 1.7, ours="modelyard-int8"),
        Target("KL of modelyard-int8", speed.get("modelyard-int8", KL), "at most", 0.01, "{:.4f}"),
        Target("Start with the graph cached, over transformers'", over_reference(START, OURS.name), "at most", 0.2),
        Target("First load, over transformers' start", over_reference(START, FIRST_LOAD), "at most", 1),
        Target("Peak memory, over transformers'", over_reference(MEMORY, OURS.name), "below", 1),
        Target(
            "Runtime, audio and hub libraries that `import modelyard` loads", len(heavy_imports()), "at most", 0, "{}"
        ),
    ]
