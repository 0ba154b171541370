"""What the suites of text generation share: the engines, the workloads, and the measures of speed and quality."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from benchmarks import data, metrics
from benchmarks.engines import Completion
from benchmarks.engines.checkpoints import load_tokenizer
from benchmarks.harness import Bench, Engine, Worker, log, race
from benchmarks.limits import Limits
from benchmarks.report import Table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ours(precision: str, label: str = "", **options: str | int) -> Engine:
    name = f"modelyard-{precision}-{label}".rstrip("-")
    return Engine(name, "modelyard:Generator", {"precision": precision, **options})


def llama_cpp(precision: str) -> Engine:
    return Engine(f"llama.cpp-{precision.lower()}", "llama_cpp:Generator", {"precision": precision})


def genai(precision: str) -> Engine:
    return Engine(f"onnxruntime-genai-{precision}", "onnxruntime_genai:Generator", {"precision": precision})


OURS, INT8, INT4 = ours("fp32"), ours("int8"), ours("int4")
NO_DRAFTS = ours("fp32", "no-drafts", prompt_lookup_num_tokens=0)
REFERENCE = Engine("transformers-fp32", "transformers:Generator")
CTRANSLATE2 = Engine("ctranslate2-fp32", "ctranslate2:Generator", {"precision": "float32"})
CTRANSLATE2_INT8 = Engine("ctranslate2-int8", "ctranslate2:Generator", {"precision": "int8"})
FP32_PEERS = [genai("fp32"), CTRANSLATE2, llama_cpp("F32")]
ROUNDED_PEERS = [llama_cpp("F16"), llama_cpp("Q8_0"), genai("int8"), CTRANSLATE2_INT8, llama_cpp("Q4_0")]

SAME, KL = "Same tokens", "KL"
KL_WINDOWS, KL_WINDOW_TOKENS = 4, 512
INT8_KL = 0.02  # the most that a peer may have, to count as a rival of int8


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
WORKLOADS = (ONE, EIGHT, LONG)


class Corpus:
    """WikiText-2, handed out as prompts that never repeat, so that no engine gains from a prefix cache."""

    def __init__(self, model: str = MODEL) -> None:
        self._tokenizer = load_tokenizer(model)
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


def speed_table(caption: str) -> Table:
    return Table(caption, {ONE.name: ".1f", EIGHT.name: ".1f", LONG.name: ".0f", SAME: "", KL: ".4f"})


def measure_speed(bench: Bench, workers: Mapping[str, Worker], corpus: Corpus, table: Table) -> None:
    continuations = defaultdict(list)
    for workload in WORKLOADS:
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


def measure_divergence(workers: Mapping[str, Worker], corpus: Corpus, table: Table) -> None:
    """Of each engine that is not in fp32. modelyard's is the worse of a window read at once, and in small steps."""
    rounded = [name for name in workers if "fp32" not in name and "f32" not in name]
    divergences: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(KL_WINDOWS if rounded and REFERENCE.name in workers else 0):
        log(f"KL, window {number + 1}")
        window = corpus.token_ids[number * KL_WINDOW_TOKENS : (number + 1) * KL_WINDOW_TOKENS]
        expected = metrics.log_softmax(workers[REFERENCE.name].call("logits", window).value)
        for name in rounded:
            for method in ("logits", "logits_in_steps") if name.startswith("modelyard") else ("logits",):
                actual = metrics.log_softmax(workers[name].call(method, window).value)
                divergences[name, method].append(metrics.kl_divergence(expected, actual))
    for (name, _), values in divergences.items():
        table.put(name, KL, max(statistics.fmean(values), table.get(name, KL) or 0))


def rivals_of_int8(table: Table) -> list[str]:
    return [engine.name for engine in FP32_PEERS + ROUNDED_PEERS if (table.get(engine.name, KL) or 0) <= INT8_KL]


def shares_of_limit(bench: Bench, model: str, engines: list[Engine], speed: Table) -> Table:
    limits = Limits(bench, model)
    table = limits.table([workload.name for workload in WORKLOADS])
    for engine in engines:
        for each in WORKLOADS if engine.name in speed.rows else ():
            least = limits.generating(engine.options["precision"], each.streams, each.prompt_tokens, each.new_tokens)
            table.put(engine.name, each.name, least * speed.get(engine.name, each.name) / each.counted_tokens)
    return table
