"""A MiniLM cross-encoder, ranking WikiText-2's paragraphs for their titles and scoring the STS Benchmark's pairs."""

import statistics

import numpy as np

from benchmarks import batching as b
from benchmarks import data, metrics
from benchmarks.engines import Query, pairs_of
from benchmarks.harness import Bench, Engine, Worker, log
from benchmarks.report import Report, Table, Target, verdicts

ROUNDS = 5
MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
PEER = Engine("sentence-transformers", "sentence_transformers:Ranker")
EXPORTS = {
    f"modelyard-{each}": Engine(f"onnxruntime-{each}", "onnxruntime:Ranker", {"precision": each})
    for each in ("fp32", "int8")
}
ENGINES = [*b.our_engines("Ranker"), PEER, *EXPORTS.values()]

BULK_QUERIES, BULK_PARAGRAPHS, SINGLE_PAIRS, QUALITY_PAIRS, QUALITY_PARAGRAPHS = 3, 10, 50, 700, 30
BATCH_SIZES = (1, 2, 4, 16)
DIFFERENCE, OVERALL, WITHIN = "Largest difference", "Spearman, pairs", "Spearman, a query's paragraphs"


def run(bench: Bench) -> Report:
    pairs = [Query(pair.first, [pair.second]) for pair in data.stsb()]
    many, few = data.spread(searches(BULK_PARAGRAPHS), BULK_QUERIES), data.spread(pairs, SINGLE_PAIRS)
    sample, queries = data.spread(pairs, QUALITY_PAIRS), searches(QUALITY_PARAGRAPHS)
    table = Table(
        f"{MODEL}, in pairs a second: {len(many)} titles with {BULK_PARAGRAPHS} paragraphs each in bulk, and "
        f"{len(few)} STS-B pairs one at a time. The difference is from sentence-transformers' scores in bulk. "
        f"Spearman's correlation is with modelyard-fp32: over {len(sample)} STS-B pairs, and as the mean for "
        f"{len(queries)} titles with up to {QUALITY_PARAGRAPHS} paragraphs each.",
        {b.BULK: ".1f", b.BATCH: "", b.SINGLE: ".1f", DIFFERENCE: ".1e", OVERALL: ".4f", WITHIN: ".4f"},
    )
    with bench.start_all(ENGINES, MODEL) as workers:
        bulk, single = b.in_bulk(workers, many, BATCH_SIZES, bench.rounds), b.one_at_a_time(workers, few, bench.rounds)
        b.put_best_speeds(table, b.BULK, bulk, len(pairs_of(many)))
        table.put_speeds(b.SINGLE, single, len(few))
        if not bench.speed_only and b.FP32 in workers:
            put_correlations(table, workers, sample, queries)
    if expected := b.first_answers(bulk, PEER.name):
        for name in table.rows.keys() - {PEER.name}:
            table.put(name, DIFFERENCE, np.abs(np.subtract(expected, b.first_answers(bulk, name))).max())

    speeds = b.speed_targets("Reranking", bulk, single, PEER.name)
    over_exports = [
        Target(f"Reranking, {peer.options['precision']}, {way}, over an export", comparison, "at least", 1.3)
        for name, peer in EXPORTS.items()
        for way, comparison in (
            ("in bulk", b.over(bulk, name, peer.name)),
            ("one at a time", b.over(single, name, peer.name)),
        )
    ]
    ranks = [Target(f"int8: {c}", table.get(b.INT8, c), "at least", 0.99, "{:.4f}") for c in (OVERALL, WITHIN)]
    return Report([table, verdicts([*speeds, *over_exports, *ranks])], [b.headline(speeds)])


def searches(count: int) -> list[Query]:
    """The title of each article but the shortest, with up to `count` of its paragraphs."""
    articles = data.articles().items()
    return [Query(title, data.spread(each, count)) for title, each in articles if len(each) >= BULK_PARAGRAPHS]


def put_correlations(table: Table, workers: dict[str, Worker], pairs: list[Query], queries: list[Query]) -> None:
    def scores(name: str) -> tuple[np.ndarray, list[np.ndarray]]:
        log(f"scoring the sample with {name}")
        of_pairs, of_queries = (workers[name].call("predict", inputs).value for inputs in (pairs, queries))
        return np.ravel(of_pairs), [np.array(each) for each in of_queries]

    exact_pairs, exact_queries = scores(b.FP32)
    for name in workers.keys() & {b.INT8, EXPORTS[b.INT8].name}:
        of_pairs, of_queries = scores(name)
        table.put(name, OVERALL, metrics.spearman(exact_pairs, of_pairs))
        table.put(name, WITHIN, statistics.mean(map(metrics.spearman, exact_queries, of_queries)))
