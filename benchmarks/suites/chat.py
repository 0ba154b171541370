"""SmolLM2-135M in conversation, one stream, with and without drafts, beside the peers' own speculation."""

from collections import Counter, defaultdict

from benchmarks import conversations, pages, quality
from benchmarks import generators as g
from benchmarks.harness import Bench, Engine, log, turns
from benchmarks.races import race
from benchmarks.remembered import reference
from benchmarks.report import Report, Table, Target, leads, verdicts

ROUNDS = 8
CONFIG = pages.ROOT / "configs" / "text-generation-drafts.yaml"
LOOKUP = Engine("modelyard-fp32-lookup", "modelyard:Generator", {"precision": "fp32", **g.NO_REUSE})
DRAFTED = Engine("modelyard-fp32-draft-model", LOOKUP.adapter, {**LOOKUP.options, "config": str(CONFIG)})
HALF = g.LLAMA_CPP["F16"]
SPECULATING = [
    g.peer("llama.cpp", "llama_cpp", "F16", lookup=True),
    g.peer("openvino", "openvino_genai", "F16", lookup=True),
]
ENGINES = [g.OURS["fp32"], LOOKUP, DRAFTED, HALF, DRAFTED.control(), *SPECULATING]

NEW_TOKENS = 90
ANSWERS, EDITS, SAME = "Answers", "Edits", "Same tokens"


def run(bench: Bench) -> Report:
    bench.rounds = min(bench.rounds, len(conversations.QUESTIONS))
    table = Table(
        f"{g.SMALL}, in tokens a second, over the first {NEW_TOKENS} tokens of each reply. A round is one question, "
        "or one request to quote or mend a paragraph.",
        {ANSWERS: ".1f", EDITS: ".1f", SAME: ""},
    )
    races, same = {}, defaultdict(Counter)
    with bench.start_all(ENGINES, g.SMALL) as workers, reference(bench, g.REFERENCE, g.SMALL) as ask:
        for column, requests in {ANSWERS: conversations.QUESTIONS, EDITS: conversations.edits()}.items():
            log(column)
            rounds = [([conversations.templated(request)], NEW_TOKENS) for request in requests[: bench.rounds]]
            races[column] = race(turns(workers, "generate"), ([conversations.templated("Hello!")], 8), rounds)
            table.put_speeds(column, races[column], NEW_TOKENS)
            for name, matches in () if bench.speed_only else quality.matches(races[column], rounds, ask).items():
                same[name].update(matches)
    for name, counts in same.items():
        table.put(name, SAME, f"{counts[True]} of {counts.total()}")

    peers = [engine.name for engine in (HALF, *SPECULATING)]
    answers, edits = races[ANSWERS].compare(DRAFTED.name, peers), races[EDITS].compare(LOOKUP.name, peers)
    differing = sum(same[engine.name][False] for engine in (LOOKUP, DRAFTED)) if same else None
    targets = [
        Target("Answers, with a draft model", races[ANSWERS].compare(DRAFTED.name, [HALF.name]), "at least", 1.7),
        Target("Answers, with a draft model, over the fastest peer", answers, "at least", 1),
        Target("Edits, with prompt lookup, over the fastest peer", edits, "at least", 1),
        Target("Replies with drafts that differ from transformers'", differing, "at most", 0, "{}"),
    ]
    jobs = {"answers with a draft model": answers, "edits with prompt lookup": edits}
    headline = leads({f"SmolLM2-135M, fp32, {job}": comparison for job, comparison in jobs.items()})
    return Report([table, verdicts(targets)], [headline])
