"""Windows, experts and linear attention, in int8, with random weights at the shapes of published models."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx

from benchmarks import footprint, smollm
from benchmarks import generators as g
from benchmarks.harness import Bench, Engine, turns
from benchmarks.machine import MemoryProbe
from benchmarks.races import Race
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.text_generation_1b import ONE, PROBE, random_model, share_of_limit
from benchmarks.workloads import Corpus, Workload

ROUNDS = 5
OURS = g.OURS["int8"]
HALF = Engine("transformers-bf16", "transformers:Generator", {"dtype": "bfloat16"})
ENGINES = [OURS, g.REFERENCE, OURS.control(), HALF]
PROMPT = Workload("Long prompt", 1, 512, 1)

GEMMA = {
    "model_type": "gemma3_text",
    "vocab_size": 262_144,
    "sliding_window": 512,
    "max_position_embeddings": 32_768,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
}
EXPERTS = {  # Granite 3.1 1B-A400M, the smallest published model with experts of this kind
    "model_type": "mixtral",
    "vocab_size": 49_155,
    "tie_word_embeddings": True,
    "max_position_embeddings": 4096,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
}
QWEN = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_value_heads": 16,
}


def run(bench: Bench) -> Report:
    speeds = smollm.speed_table("Random weights", (ONE, PROMPT))
    targets = [
        *against_memory(bench, speeds, "Gemma 3 1B", GEMMA, 0.8),
        *against_memory(bench, speeds, "1B with experts", EXPERTS, 0.7),
        *against_transformers(bench, speeds, "Qwen3.5 0.8B", QWEN),
    ]
    return Report([speeds, verdicts(targets)])


def against_memory(bench: Bench, speeds: Table, name: str, shape: dict, least: float) -> Iterator[Target]:
    if not bench.selects(OURS):
        return
    model, cache = random_model(bench, shape), Path(os.environ["MODELYARD_CACHE"])
    before, prompts = set(cache.rglob("*.onnx")), Corpus(model).schedule([ONE], bench.rounds)[ONE]
    with bench.start_all([OURS, OURS.control()], model) as workers:
        [graph] = set(cache.rglob("*.onnx")) - before
        result = ONE.race(turns(workers, "generate") | {PROBE: MemoryProbe(bench.threads).turn}, prompts)
        speeds.put(f"{name}, {OURS.name}", ONE.name, result.speed(OURS.name, ONE.counted_tokens))
        share = share_of_limit(result, OURS.name, read_each_step(graph, shape))
        yield Target(f"{name}: one stream's share of the limit", share, "at least", least, "{:.0%}")
        if (window := shape.get("sliding_window")) and not bench.speed_only:
            twice, ten_times = workers[OURS.name].call("window_bytes", [2 * window, 10 * window]).value
            measure = f"{name}: the windowed layers' cache at ten times the window, against that at twice"
            yield Target(measure, ten_times / 1e6, "at most", twice / 1e6, "{:.1f} MB")


def read_each_step(graph: Path, shape: dict) -> float:
    """In bytes. Of the experts, only those that one token chooses count."""
    tensors = onnx.load(graph, load_external_data=False).graph.initializer
    sizes = {each.name: int(entry.value) for each in tensors for entry in each.external_data if entry.key == "length"}
    idle = 1 - shape.get("num_experts_per_tok", 1) / shape.get("num_local_experts", 1)
    experts = sum(size for name, size in sizes.items() if ".experts" in name)
    return sum(sizes.values()) - footprint.looked_up_bytes(graph) - idle * experts


def against_transformers(bench: Bench, speeds: Table, name: str, shape: dict) -> Iterator[Target]:
    model, peers = random_model(bench, shape), [g.REFERENCE.name, HALF.name]
    prompts = Corpus(model).schedule((ONE, PROMPT), bench.rounds)
    with bench.start_all(ENGINES, model) as workers:
        for workload in (ONE, PROMPT):
            result = workload.race(turns(workers, "generate"), prompts[workload], peers, [peers])
            named = Race({f"{name}, {engine}": replies for engine, replies in result.replies.items()})
            speeds.put_speeds(workload.name, named, workload.counted_tokens)
            yield Target(f"{name}: {workload.name.lower()}", result.compare(OURS.name, peers), "at least", 3)
