"""t5-small and MiniLM in fp32, on the STS Benchmark: encoding, translation and sentence embeddings."""

from collections.abc import Iterable

import numpy as np

from benchmarks import data, metrics
from benchmarks.harness import Bench, Engine, log, race
from benchmarks.report import Table, Target, verdicts

T5 = "google-t5/t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

ENCODERS = [
    Engine("modelyard", "modelyard:Encoder"),
    Engine("transformers", "transformers:Encoder", {"sort": False}),
    Engine("transformers-sorted", "transformers:Encoder", {"sort": True}),
]
TRANSLATORS = [
    Engine("modelyard", "modelyard:Translator"),
    Engine("transformers", "transformers:Translator"),
    Engine("ctranslate2", "ctranslate2:Translator"),
]
OUR_EMBEDDER = Engine("modelyard", "modelyard:Embedder")
EMBEDDERS = [
    OUR_EMBEDDER,
    Engine("sentence-transformers", "sentence_transformers:Embedder"),
    Engine("fastembed", "fastembed:Embedder", {"export": "Xenova/all-MiniLM-L6-v2"}),
]
ENGINES = [*ENCODERS, *TRANSLATORS, *EMBEDDERS]

# The file is ordered by genre, so a sample takes every nth pair.
SAMPLE_STRIDE, TRANSLATION_STRIDE = 5, 87
MAX_NEW_TOKENS = 64
WARM_UP_SENTENCES = 64
LAZY_SENTENCES = 500
FEW, MANY = 10_000, 100_000

SENTENCES, TOKENS, MEMORY = "Sentences a second", "Tokens a second", "Peak memory (MB)"
DIFFERENCE, SAME = "Largest difference from transformers", "Same tokens as transformers"
COSINE, SPEARMAN = "Least cosine to sentence-transformers", "Spearman correlation"


def run(bench: Bench) -> list[Table]:
    pairs = data.stsb()
    sample = sentences_of(pairs[::SAMPLE_STRIDE])
    tables = [
        measure_encoding(bench, sample),
        measure_translation(bench, [pair.first for pair in pairs[::TRANSLATION_STRIDE]]),
        measure_embedding(bench, sample, pairs),
        measure_lazy_memory(bench, sorted(sentences_of(pairs), key=len)[:LAZY_SENTENCES]),
    ]
    return [*tables, verdicts(targets(*tables))]


def sentences_of(pairs: Iterable[data.Pair]) -> list[str]:
    return [sentence for pair in pairs for sentence in (pair.first, pair.second)]


def measure_encoding(bench: Bench, sentences: list[str]) -> Table:
    table = Table(
        f"The encoder of {T5} on {len(sentences):,} STS-B sentences. transformers runs batches of 32, "
        "in the file's order or sorted by their number of tokens.",
        {SENTENCES: ".0f", DIFFERENCE: ".1e"},
    )
    with bench.start_all(ENCODERS, T5) as workers:
        results = race(workers, "encode", (sentences[-WARM_UP_SENTENCES:],), [(sentences,)] * bench.rounds)
    states = {name: np.concatenate(replies[0].value) for name, replies in results.items()}
    for name, replies in results.items():
        table.put(name, SENTENCES, metrics.rate(len(sentences), replies))
        if "transformers" in states and name != "transformers":
            table.put(name, DIFFERENCE, np.abs(states[name] - states["transformers"]).max())
    return table


def measure_translation(bench: Bench, sentences: list[str]) -> Table:
    table = Table(
        f"{T5} translating {len(sentences)} STS-B sentences into German, one at a time, greedy.",
        {TOKENS: ".1f", SAME: ""},
    )
    prompts = [f"translate English to German: {sentence}" for sentence in sentences]
    with bench.start_all(TRANSLATORS, T5) as workers:
        results = race(workers, "translate", (prompts[-2:], MAX_NEW_TOKENS), [(prompts, MAX_NEW_TOKENS)] * bench.rounds)
    for name, replies in results.items():
        translations = replies[0].value
        table.put(name, TOKENS, metrics.rate(sum(map(len, translations)), replies))
        if "transformers" in results:
            table.put(name, SAME, metrics.agreement(results["transformers"][0].value, translations))
    return table


def measure_embedding(bench: Bench, sentences: list[str], pairs: list[data.Pair]) -> Table:
    table = Table(
        f"{MINILM}: speed on {len(sentences):,} STS-B sentences, and quality on all {len(pairs):,} pairs. "
        "Both peers run batches of 32, sorted by length.",
        {SENTENCES: ".0f", COSINE: ".6f", SPEARMAN: ".4f"},
    )
    with bench.start_all(EMBEDDERS, MINILM) as workers:
        results = race(workers, "embed", (sentences[-WARM_UP_SENTENCES:],), [(sentences,)] * bench.rounds)
        log("embedding every pair")
        embeddings = {name: worker.call("embed", sentences_of(pairs)).value for name, worker in workers.items()}
    similarities = np.array([pair.similarity for pair in pairs])
    for name, vectors in embeddings.items():
        table.put(name, SENTENCES, metrics.rate(len(sentences), results[name]))
        table.put(name, SPEARMAN, metrics.spearman(metrics.cosines(vectors[0::2], vectors[1::2]), similarities))
        if "sentence-transformers" in embeddings and name != "sentence-transformers":
            table.put(name, COSINE, metrics.cosines(vectors, embeddings["sentence-transformers"]).min())
    return table


def measure_lazy_memory(bench: Bench, sentences: list[str]) -> Table:
    """Runs after `measure_embedding`, so that building the graph is no part of either peak."""
    table = Table(
        f"modelyard embedding a generator that cycles through the {len(sentences)} shortest STS-B sentences, "
        "in a fresh process for each row.",
        {MEMORY: ".0f"},
        corner="Sentences",
    )
    if bench.selects(OUR_EMBEDDER):
        for count in (FEW, MANY):
            log(f"embedding {count:,} sentences lazily")
            with bench.start(OUR_EMBEDDER, MINILM) as worker:
                reply = worker.call("drain", sentences, count)
            table.put(f"{reply.value:,}", MEMORY, reply.peak_megabytes)
    return table


def targets(encoding: Table, translation: Table, embedding: Table, memory: Table) -> list[Target]:
    def speed(task: str, table: Table, column: str, peer: str, bound: float) -> Target:
        return Target(f"{task}: modelyard over {peer}", table.ratio(column, "modelyard", peer), "at least", bound)

    growth = memory.ratio(MEMORY, f"{MANY:,}", f"{FEW:,}")
    return [
        speed("Encoding", encoding, SENTENCES, "transformers", 2),
        speed("Encoding", encoding, SENTENCES, "transformers-sorted", 1.5),
        speed("Translation", translation, TOKENS, "transformers", 2.5),
        speed("Translation", translation, TOKENS, "ctranslate2", 1.2),
        speed("Embeddings", embedding, SENTENCES, "sentence-transformers", 1.3),
        Target(
            "Embeddings: modelyard over fastembed", embedding.ratio(SENTENCES, "modelyard", "fastembed"), "above", 1
        ),
        Target(COSINE, embedding.get("modelyard", COSINE), "at least", 0.9999, "{:.6f}"),
        Target(f"Peak memory for {MANY:,} sentences, over that for {FEW:,}", growth, "at most", 1.1),
    ]
