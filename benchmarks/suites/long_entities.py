"""How the time to find entities grows with the length of the text."""

from functools import partial

from benchmarks import data
from benchmarks.harness import CONTROL, Bench, Engine
from benchmarks.races import race
from benchmarks.ratios import Comparison
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.suites.entities import MODEL

ROUNDS = 5
OURS = Engine("modelyard-fp32", "modelyard:Tagger", {"precision": "fp32"})
ENGINES = [OURS, OURS.control()]

WORDS, TIMES = 750, 10
SHORT, LONG = "the text", "the text ten times"
SECONDS, FOUND = "Seconds", "Entities"


def run(bench: Bench) -> Report:
    text = " ".join(" ".join(data.wikitext_sentences()).split()[:WORDS])
    with bench.start(OURS, MODEL) as ours, bench.start(OURS.control(), MODEL) as control:
        entries = {
            SHORT: partial(ours.turn, "predict_each", [text]),
            LONG: partial(ours.turn, "predict_each", [" ".join([text] * TIMES)]),
            SHORT + CONTROL: partial(control.turn, "predict_each", [text]),
        }
        for worker in (ours, control):
            worker.turn("predict_each", [text])
        result = race(entries, None, [()] * bench.rounds)

    table = Table(f"{MODEL} in fp32, on {WORDS} words of WikiText-2.", {SECONDS: ".2f", FOUND: ","}, corner="Input")
    for name, [first, *_] in result.replies.items():
        table.put(name, SECONDS, 1 / result.speed(name, 1))
        table.put(name, FOUND, len(first.value[0]))
    growth = Comparison(result.ratio(SHORT, LONG), result.control, SHORT)
    return Report([table, verdicts([Target("Entities: time for a text ten times as long", growth, "at most", 11)])])
