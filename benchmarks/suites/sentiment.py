"""DistilBERT's sentiment labels for the sentences of the STS Benchmark."""

from benchmarks import batching as b
from benchmarks import data, metrics
from benchmarks.harness import Bench, Engine, log
from benchmarks.report import Report, Table, Target, verdicts

ROUNDS = 5
MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PEER = Engine("transformers", "transformers:Classifier")
ENGINES = [*b.our_engines("Classifier"), PEER]

BULK_SENTENCES, SINGLE_SENTENCES, QUALITY_SENTENCES = 160, 32, 2000
BATCH_SIZES = (8, 16, 32, 64)
SAME = "transformers' labels"


def run(bench: Bench) -> Report:
    sentences = list(dict.fromkeys(data.sentences_of(data.stsb())))
    many, few, sample = (data.spread(sentences, n) for n in (BULK_SENTENCES, SINGLE_SENTENCES, QUALITY_SENTENCES))
    with bench.start_all(ENGINES, MODEL) as workers:
        bulk, single = b.in_bulk(workers, many, BATCH_SIZES, bench.rounds), b.one_at_a_time(workers, few, bench.rounds)
        kept = None
        if not bench.speed_only and {b.FP32, b.INT8} <= workers.keys():
            log("labelling the sample in both precisions")
            kept = metrics.share_alike(*(workers[name].call("predict", sample).value for name in (b.FP32, b.INT8)))

    table = Table(
        f"{MODEL}, in STS-B sentences a second: {len(many)} in bulk, and {len(few)} one at a time.",
        {b.BULK: ".1f", b.BATCH: "", b.SINGLE: ".1f", SAME: ""},
    )
    b.put_best_speeds(table, b.BULK, bulk, len(many))
    table.put_speeds(b.SINGLE, single, len(few))
    if expected := b.first_answers(bulk, PEER.name):
        for name in table.rows.keys() & {b.FP32, b.INT8}:
            table.put(name, SAME, metrics.agreement(expected, b.first_answers(bulk, name)))
    speeds = b.speed_targets("Sentiment", bulk, single, PEER.name)
    labels = Target(f"int8: fp32's labels, of {len(sample):,}", kept, "at least", b.LEAST_SHARE, "{:.2%}")
    return Report([table, verdicts([*speeds, labels])], [b.headline(speeds)])
