"""all-mpnet-base-v2's embeddings of the STS Benchmark's sentences, beside a plain export."""

from benchmarks import batching as b
from benchmarks import data, metrics
from benchmarks.harness import Bench, Engine
from benchmarks.remembered import reference
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.encoders import COSINE, EMBEDDING_REFERENCE, SENTENCES

ROUNDS = 5
MODEL = "sentence-transformers/all-mpnet-base-v2"
EXPORTS = {
    each: Engine(f"onnxruntime-{each}", "onnxruntime:Embedder", {"precision": each}) for each in ("fp32", "int8")
}
ENGINES = [*b.our_engines("Embedder"), *EXPORTS.values()]

BULK_SENTENCES = 96
BATCH_SIZES = (4, 8, 16, 32)


def run(bench: Bench) -> Report:
    sentences = data.spread(data.sentences_of(data.stsb()), BULK_SENTENCES)
    table = Table(
        f"{MODEL}, on {len(sentences)} STS-B sentences. The cosine is to sentence-transformers' embedding.",
        {SENTENCES: ".1f", b.BATCH: "", COSINE: ".5f"},
    )
    with bench.start_all(ENGINES, MODEL) as workers:
        result = b.in_bulk(workers, sentences, BATCH_SIZES, bench.rounds, "embed")
    b.put_best_speeds(table, SENTENCES, result, len(sentences))
    with reference(bench, EMBEDDING_REFERENCE, MODEL) as ask:
        for name in () if bench.speed_only else table.rows:
            table.put(name, COSINE, metrics.cosines(b.first_answers(result, name), ask("embed", sentences)).min())
    speeds = [
        Target(f"all-mpnet-base-v2, {each}", b.over(result, f"modelyard-{each}", peer.name), "at least", 1.3)
        for each, peer in EXPORTS.items()
    ]
    return Report([table, verdicts(speeds)])
