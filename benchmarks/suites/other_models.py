"""GPT-2, and a Llama of a billion random weights: a check that nothing is tuned to one small model."""

import os
from pathlib import Path

from benchmarks import generators as g
from benchmarks.harness import Bench, Engine
from benchmarks.report import Table, Target, verdicts

GPT2 = "openai-community/gpt2"
MAKER = Engine("maker", "transformers:RandomLlama")

# Random weights repeat themselves, and so does GPT-2, so drafts would flatter modelyard.
INT8, INT4 = (g.ours(precision, "no-drafts", prompt_lookup_num_tokens=0) for precision in ("int8", "int4"))
OURS = [g.NO_DRAFTS, INT8, INT4]
EXACT = [g.CTRANSLATE2, g.llama_cpp("F32")]
HALF, GENAI = g.llama_cpp("F16"), g.genai("int8")  # the builder of the second has no GPT-2
EIGHT_BITS, FOUR_BITS = g.llama_cpp("Q8_0"), g.llama_cpp("Q4_0")
ROUNDED = [INT8, HALF, g.CTRANSLATE2_INT8, EIGHT_BITS, INT4, FOUR_BITS]
ENGINES = [g.NO_DRAFTS, g.REFERENCE, *EXACT, *ROUNDED, GENAI]


def run(bench: Bench) -> list[Table]:
    small, corpus = g.speed_table(f"{GPT2}, in tokens a second."), g.Corpus(GPT2)
    with bench.start_all([engine for engine in ENGINES if engine != GENAI], GPT2) as workers:
        g.measure_speed(bench, workers, corpus, small)
        g.measure_divergence(workers, corpus, small)
    tables = [small, g.shares_of_limit(bench, GPT2, OURS, small)]

    folder = str(Path(os.environ["MODELYARD_BENCH_CACHE"], "random-llama"))
    with bench.start(MAKER, g.MODEL) as maker:
        weights = maker.call("save", folder).value
    large = g.speed_table(f"A Llama with {weights / 1e9:.1f} billion random weights, in tokens a second.")
    del large.columns[g.SAME], large.columns[g.KL]  # neither means anything for random weights
    for engines in ([g.NO_DRAFTS, *EXACT], [GENAI, *ROUNDED]):  # together they would need over 24 GB
        with bench.start_all(engines, folder) as workers:
            g.measure_speed(bench, workers, g.Corpus(), large)
    tables += [large, g.shares_of_limit(bench, folder, OURS, large)]
    quality = [
        Target(f"GPT-2: KL of {engine.options['precision']}", small.get(engine.name, g.KL), "at most", most, "{:.3f}")
        for engine, most in ((INT8, g.INT8_KL), (INT4, 0.2))
    ]
    return [*tables, verdicts([*quality, *targets("GPT-2", small), *targets("Random Llama", large)])]


def targets(model: str, speed: Table) -> list[Target]:
    """The bounds that SmolLM2 has. CTranslate2's int8 is no rival where its KL is too large, or is not known."""
    good = [g.CTRANSLATE2_INT8] * ((speed.get(g.CTRANSLATE2_INT8.name, g.KL) or 1) <= g.INT8_KL)
    rivals = [engine.name for engine in (*EXACT, HALF, EIGHT_BITS, GENAI, *good) if engine.name in speed.rows]
    rows = [
        (g.ONE, "fp32 over llama.cpp-f32", g.NO_DRAFTS, [g.llama_cpp("F32").name], 0.95),
        *(
            (workload, "int8 over the fastest peer of its quality", INT8, rivals, bound)
            for workload, bound in zip(g.WORKLOADS, (1.1, 1.2, 1.05), strict=True)
        ),
        (g.ONE, "int4 over llama.cpp-q4_0", INT4, [FOUR_BITS.name], 0.9),
    ]
    return [
        Target(f"{model}, {workload.name}: {text}", speed.ratio(workload.name, engine.name, *peers), "at least", bound)
        for workload, text, engine, peers, bound in rows
    ]
