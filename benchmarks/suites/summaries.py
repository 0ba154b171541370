"""bart-large-cnn's summaries of WikiText-2's articles, by beam search."""

import sys
from itertools import cycle, islice

from benchmarks import data, metrics
from benchmarks.harness import Bench, Engine, turns
from benchmarks.races import race
from benchmarks.report import Report, Table, Target, leads, verdicts

ROUNDS = 5
MODEL = "facebook/bart-large-cnn"
OURS = Engine("modelyard-fp32", "modelyard:Summariser")
TRANSFORMERS, CTRANSLATE2 = (Engine(each, f"{each}:Summariser") for each in ("transformers", "ctranslate2"))
ENGINES = [OURS, TRANSFORMERS, CTRANSLATE2, OURS.control()]

WORDS, BEAMS, NEW_TOKENS = 350, 4, 64
WARM_UP = ("A short text to start with.", BEAMS, 4)
START, END = 0, 2
SECONDS, SAME = "Seconds a summary", "Same tokens"


def run(bench: Bench) -> Report:
    articles = (" ".join(paragraphs).split() for paragraphs in data.articles().values())
    texts = [" ".join(words[:WORDS]) for words in articles if len(words) >= WORDS]
    rounds = [(text, BEAMS, NEW_TOKENS) for text in islice(cycle(texts), bench.rounds)]
    with bench.start_all(ENGINES, MODEL) as workers:
        result = race(turns(workers, "summarise"), WARM_UP, rounds)

    table = Table(
        f"{MODEL} with {BEAMS} beams. Each round turns the first {WORDS} words of another article into "
        f"{NEW_TOKENS} tokens.",
        {SECONDS: ".2f", SAME: ""},
    )
    summaries = {name: [between_marks(each.value) for each in replies] for name, replies in result.replies.items()}
    for name, written in summaries.items():
        if (lengths := {len(each) + 2 for each in written}) != {NEW_TOKENS}:
            sys.exit(f"{name} did not write {NEW_TOKENS} tokens, but {sorted(lengths)}")
        table.put(name, SECONDS, 1 / result.speed(name, 1))
        if name != TRANSFORMERS.name and TRANSFORMERS.name in summaries:
            table.put(name, SAME, metrics.agreement(summaries[TRANSFORMERS.name], written))
    speeds = [
        Target(f"bart-large-cnn, over {peer.name}", result.compare(OURS.name, [peer.name]), "at least", bound)
        for peer, bound in ((TRANSFORMERS, 2), (CTRANSLATE2, 1))
    ]
    fastest = result.compare(OURS.name, [TRANSFORMERS.name, CTRANSLATE2.name])
    return Report([table, verdicts(speeds)], [leads({f"bart-large-cnn, fp32, {BEAMS} beams": fastest})])


def between_marks(tokens: list[int]) -> list[int]:
    """Engines differ in whether they return the start and end tokens."""
    return tokens[tokens[0] == START : len(tokens) - (tokens[-1] == END)]
