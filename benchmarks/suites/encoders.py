"""MiniLM's sentence embeddings and t5-small's translations, on the STS Benchmark."""

import numpy as np

from benchmarks import data, metrics
from benchmarks.harness import Bench, Engine, log, turns
from benchmarks.races import Race, race
from benchmarks.remembered import reference
from benchmarks.report import Report, Table, Target, leads, verdicts

ROUNDS = 8
T5 = "google-t5/t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

FP32, INT8 = (Engine(f"modelyard-{each}", "modelyard:Embedder", {"precision": each}) for each in ("fp32", "int8"))
FASTEMBED = Engine("fastembed", "fastembed:Embedder", {"export": "Xenova/all-MiniLM-L6-v2"})
EMBEDDERS = [FP32, INT8, FASTEMBED, INT8.control()]
EMBEDDING_REFERENCE = Engine("sentence-transformers", "sentence_transformers:Embedder")

TRANSLATOR = Engine("modelyard-fp32", "modelyard:Translator")
CTRANSLATE2 = Engine("ctranslate2", "ctranslate2:Translator")
TRANSLATORS = [TRANSLATOR, CTRANSLATE2, TRANSLATOR.control()]
TRANSLATION_REFERENCE = Engine("transformers", "transformers:Translator")
ENGINES = [*EMBEDDERS, *TRANSLATORS]

# The file is ordered by genre, so a sample takes every nth pair.
SAMPLE_STRIDE, TRANSLATION_STRIDE = 5, 125
MAX_NEW_TOKENS = 64

SENTENCES, TOKENS = "Sentences a second", "Tokens a second"
SAME, COSINE, SPEARMAN = "Same tokens", "Least cosine", "Spearman correlation"


def run(bench: Bench) -> Report:
    pairs = data.stsb()
    embedding, embedded = measure_embedding(bench, pairs)
    translation, translated = measure_translation(bench, [pair.first for pair in pairs[::TRANSLATION_STRIDE]])
    speeds = [
        Target("MiniLM, fp32", embedded.compare(FP32.name, [FASTEMBED.name]), "at least", 1.5),
        Target("MiniLM, int8", embedded.compare(INT8.name, [FASTEMBED.name]), "at least", 3),
        Target("t5-small translation, fp32", translated.compare(TRANSLATOR.name, [CTRANSLATE2.name]), "at least", 1.8),
    ]
    cosines = [
        Target("MiniLM, fp32: least cosine", embedding.get(FP32.name, COSINE), "at least", 0.9999, "{:.5f}"),
        Target("MiniLM, int8: least cosine", embedding.get(INT8.name, COSINE), "at least", 0.99, "{:.5f}"),
    ]
    headline = leads({target.measure: target.value for target in speeds})
    return Report([embedding, translation, verdicts([*speeds, *cosines])], [headline])


def measure_embedding(bench: Bench, pairs: list[data.Pair]) -> tuple[Table, Race]:
    sample, sentences = data.sentences_of(pairs[::SAMPLE_STRIDE]), data.sentences_of(pairs)
    table = Table(
        f"{MINILM}: speed on {len(sample):,} STS-B sentences, and quality on all {len(pairs):,} pairs. "
        "The cosine is to sentence-transformers' embedding.",
        {SENTENCES: ",.0f", COSINE: ".5f", SPEARMAN: ".4f"},
    )
    with bench.start_all(EMBEDDERS, MINILM) as workers, reference(bench, EMBEDDING_REFERENCE, MINILM) as ask:
        result = race(turns(workers, "embed"), (sample,), [(sample,)] * bench.rounds)
        table.put_speeds(SENTENCES, result, len(sample))
        for name in () if bench.speed_only else workers.keys() - {INT8.control().name}:
            log(f"embedding every pair with {name}")
            vectors = workers[name].call("embed", sentences).value
            similarities = metrics.cosines(vectors[0::2], vectors[1::2])
            table.put(name, SPEARMAN, metrics.spearman(similarities, np.array([pair.similarity for pair in pairs])))
            table.put(name, COSINE, metrics.cosines(vectors, ask("embed", sentences)).min())
    return table, result


def measure_translation(bench: Bench, sentences: list[str]) -> tuple[Table, Race]:
    table = Table(
        f"{T5} translating {len(sentences)} STS-B sentences into German, one at a time.", {TOKENS: ".1f", SAME: ""}
    )
    work = ([f"translate English to German: {sentence}" for sentence in sentences], MAX_NEW_TOKENS)
    with bench.start_all(TRANSLATORS, T5) as workers, reference(bench, TRANSLATION_REFERENCE, T5) as ask:
        result = race(turns(workers, "translate"), work, [work] * bench.rounds)
        for name, [first, *_] in result.replies.items():
            table.put(name, TOKENS, result.speed(name, sum(map(len, first.value))))
            if not bench.speed_only:
                table.put(name, SAME, metrics.agreement(ask("translate", *work), first.value))
    return table, result
