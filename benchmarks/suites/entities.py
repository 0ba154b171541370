"""The named entities that BERT finds in sentences of WikiText-2."""

from benchmarks import batching as b
from benchmarks import data, metrics
from benchmarks.harness import Bench, Engine, Worker, log
from benchmarks.report import Report, Table, Target, verdicts

ROUNDS = 5
MODEL = "dslim/bert-base-NER"
PEER = Engine("transformers", "transformers:Tagger")
ENGINES = [*b.our_engines("Tagger"), PEER]

BULK_SENTENCES, SINGLE_SENTENCES, QUALITY_SENTENCES = 40, 10, 500
BATCH_SIZES = (4, 8, 16, 32)
SAME = "Sentences with transformers' entities"


def run(bench: Bench) -> Report:
    sentences = data.wikitext_sentences()
    many, few, sample = (data.spread(sentences, n) for n in (BULK_SENTENCES, SINGLE_SENTENCES, QUALITY_SENTENCES))
    with bench.start_all(ENGINES, MODEL) as workers:
        bulk, single = b.in_bulk(workers, many, BATCH_SIZES, bench.rounds), b.one_at_a_time(workers, few, bench.rounds)
        judged = not bench.speed_only and {b.FP32, b.INT8} <= workers.keys()
        quality = kept_in_int8(workers, sample) if judged else []

    table = Table(
        f"{MODEL}, in WikiText-2 sentences a second: {len(many)} in bulk, and {len(few)} one at a time.",
        {b.BULK: ".1f", b.BATCH: "", b.SINGLE: ".1f", SAME: ""},
    )
    b.put_best_speeds(table, b.BULK, bulk, len(many))
    table.put_speeds(b.SINGLE, single, len(few))
    if expected := b.first_answers(bulk, PEER.name):
        for name in table.rows.keys() & {b.FP32, b.INT8}:
            table.put(name, SAME, metrics.agreement(expected, b.first_answers(bulk, name)))
    speeds = b.speed_targets("Entities", bulk, single, PEER.name)
    return Report([table, verdicts([*speeds, *quality])], [b.headline(speeds)])


def kept_in_int8(workers: dict[str, Worker], sentences: list[str]) -> list[Target]:
    """Most words are in no entity, so whole entities are compared too."""
    log("tagging the sample in both precisions")
    exact, rough = (workers[name].call("predict", sentences).value for name in (b.FP32, b.INT8))
    labels = [metrics.word_labels(sentences, found) for found in (exact, rough)]
    shares = {
        f"int8: fp32's labels, of {len(labels[0]):,} words": metrics.share_alike(*labels),
        f"int8: entities shared with fp32, which finds {sum(map(len, exact)):,}": metrics.shared_entities(exact, rough),
    }
    return [Target(measure, share, "at least", b.LEAST_SHARE, "{:.2%}") for measure, share in shares.items()]
