"""A Llama of 1.1 billion random weights in bf16: the machine's memory limit, the peers, memory and start-up time."""

import time
from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks import footprint, quality, smollm
from benchmarks import generators as g
from benchmarks.harness import CONTROL, Bench, Engine, Reply, cache_folder, log, turns
from benchmarks.machine import PROBED_BYTES, MemoryProbe
from benchmarks.races import Race, race
from benchmarks.ratios import Comparison, Ratio
from benchmarks.report import Report, Table, Target, lead, verdicts
from benchmarks.workloads import Corpus, Workload

ROUNDS = 5
MAKER = Engine("maker", "transformers:RandomModel")
TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
EXACT, ROUNDED = ([peer for peer in g.PEERS if (g.bits(peer) >= 16) == exact] for exact in (True, False))
# All at once they would not fit in 24 GB, so they race in two heats, each with a control.
HEATS = {
    ("fp32",): [g.OURS["fp32"], EXACT[0], g.OURS["fp32"].control(), *EXACT[1:]],
    ("int8", "int4"): [g.OURS["int8"], g.OURS["int4"], *ROUNDED[:3], g.OURS["int8"].control(), *ROUNDED[3:]],
}
ENGINES = [engine for engines in HEATS.values() for engine in engines]
# KL means nothing for random weights. Peers count at their nominal precision, but this one fails int8's on SmolLM2.
DIVERGENCES = {g.CTRANSLATE2.name: g.MOST_KL["int4"]}

ONE = Workload("One stream", 1, 4, 24)  # so short a prompt is one more step that memory bounds
WORKLOADS = (ONE, Workload("Eight streams", 8, 4, 8), Workload("Long prompt", 1, 128, 1))
PROBE = "memory"
LEAST_SHARE, LONGEST_START = 0.85, 2


def run(bench: Bench) -> Report:
    model = random_model(bench, TINY_LLAMA)
    corpus = Corpus(model)
    prompts = corpus.schedule(WORKLOADS, bench.rounds)
    footprints = footprint.measure(bench, model, (prompts[ONE][0], 8))
    probe = MemoryProbe(bench.threads)

    speeds = smollm.speed_table("A Llama of TinyLlama's shape, with random weights", WORKLOADS)
    headline, targets = smollm.headline_table(WORKLOADS), []
    for precisions, engines in HEATS.items():
        peers = [engine for engine in engines if engine in g.PEERS]
        rivals = {precision: g.rivals(precision, peers, DIVERGENCES) for precision in precisions}
        with bench.start_all(engines, model) as workers:
            for workload in WORKLOADS if workers else ():
                racers = turns(workers, "generate") | ({PROBE: probe.turn} if workload == ONE else {})
                result = workload.race(racers, prompts[workload], [peer.name for peer in peers], rivals.values())
                speeds.put_speeds(
                    workload.name, Race({name: result.replies[name] for name in workers}), workload.counted_tokens
                )
                for precision in precisions:
                    if comparison := result.compare(g.OURS[precision].name, rivals[precision]):
                        targets.append(Target(f"{precision}: {workload.name.lower()}", comparison, "at least", 1))
                        headline.put(f"1.1B Llama, {precision}", workload.name, lead(comparison))
                if workload == ONE:
                    targets += shares_of_limit(result, footprints)
            targets += () if bench.speed_only else quality.same_bits(workers, corpus.token_ids)

    starts, start_target = measure_starts(bench, model, prompts[ONE][0])
    targets = sorted([*targets, *footprint.targets(footprints, model)], key=lambda target: target.measure[:4])
    return Report([speeds, footprint.table(footprints), starts, verdicts([*targets, start_target])], [headline])


def random_model(bench: Bench, shape: Mapping[str, object]) -> str:
    folder = cache_folder() / f"random-{shape['model_type']}"
    if not (folder / "tokenizer_config.json").exists():  # the last file to be written
        with bench.start(MAKER, g.SMALL) as maker:
            maker.call("save", str(folder), shape)
    return str(folder)


def share_of_limit(result: Race, name: str, bytes_each_step: float) -> Comparison:
    """The rate at which one stream reads its weights, over the probe's in the same round."""
    passes = ONE.new_tokens * bytes_each_step / PROBED_BYTES
    pairs = zip(result.replies[name], result.replies[PROBE], strict=True)
    limit = f"memory, at {result.speed(PROBE, PROBED_BYTES) / 1e9:.1f} GB/s"
    return Comparison(Ratio.of(passes * most.seconds / ours.seconds for ours, most in pairs), result.control, limit)


def shares_of_limit(result: Race, footprints: Mapping[str, footprint.Footprint]) -> Iterator[Target]:
    for precision, each in footprints.items():
        if (name := g.OURS[precision].name) in result.replies:
            share = share_of_limit(result, name, each.read_each_step * 1e6)
            yield Target(f"{precision}: one stream's share of the limit", share, "at least", LEAST_SHARE, "{:.0%}")


def measure_starts(bench: Bench, model: str, prompts: list[str]) -> tuple[Table, Target]:
    """In fp32, whose weights are the largest. The warm-up leaves both graphs cached."""
    engine, column, small, large = g.OURS["fp32"], "Seconds", "SmolLM2-135M", "1.1B Llama"
    table = Table("From a process's start to its first token, in fp32, graph cached.", {column: ".2f"}, corner="Model")

    def start(source: str) -> Reply:
        started = time.perf_counter()
        with bench.start(engine, source, HF_HUB_OFFLINE="1") as worker:
            worker.call("generate", prompts, 1)
            return Reply(None, time.perf_counter() - started)

    slower = None
    if bench.selects(engine) and not bench.speed_only:
        log("Start to first token")
        with bench.start(engine, g.SMALL):  # downloads what the offline starts need
            sources = {small: g.SMALL, large: model, f"{small}{CONTROL}": g.SMALL}
        result = race({name: partial(start, source) for name, source in sources.items()}, (), [()] * bench.rounds)
        for name in sources:
            table.put(name, column, 1 / result.speed(name, 1))
        slower = Comparison(result.ratio(small, large), result.control, small)
    return table, Target("Time from start to first token", slower, "at most", LONGEST_START)
