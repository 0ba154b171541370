"""SmolLM2-135M in conversation, one stream: answers, edits, drafts that miss, and a second turn."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks import conversations, metrics
from benchmarks import generators as g
from benchmarks.engines.checkpoints import load_tokenizer
from benchmarks.harness import Bench, Engine, Worker, race
from benchmarks.limits import Limits
from benchmarks.report import Table, Target, verdicts

CONFIG = Path(__file__).parents[2] / "configs" / "text-generation-drafts.yaml"
DRAFTED = g.ours("fp32", "draft-model", config=str(CONFIG))
OURS = [g.OURS, DRAFTED, g.NO_DRAFTS, g.INT8, g.INT4]
HALF = g.llama_cpp("F16")
EXACT = [g.OURS, DRAFTED, g.NO_DRAFTS, g.REFERENCE, *g.FP32_PEERS, HALF]
# With no 3-gram allowed twice, whatever followed two tokens before cannot follow them again.
MISSING = g.ours("fp32", "missing", no_repeat_ngram_size=3, prefix_cache_mb=0)
TRIES = {"on": {}, "off": {"prompt_lookup_num_tokens": 0}}
RACERS = [*OURS, g.REFERENCE, *g.FP32_PEERS, *g.ROUNDED_PEERS]
ENGINES = [*RACERS, MISSING]

NEW_TOKENS = 90
PROMPTS_PER_ROUND = 3
FIRST_TURN_TOKENS = 1000

ANSWERS, EDITS, SPEED = "Answers", "Edits", "Tokens a second"
FIRST, SECOND = "First turn (ms)", "Second turn (ms)"


def run(bench: Bench) -> list[Table]:
    count = bench.rounds * PROMPTS_PER_ROUND
    requests = {ANSWERS: conversations.QUESTIONS[:count], EDITS: conversations.edits()[:count]}
    speed = Table(
        f"{g.MODEL}, greedy, in tokens a second with the prompt's time included: the first {NEW_TOKENS} tokens for "
        f"each of {len(requests[ANSWERS])} questions, and for as many requests to quote or mend a paragraph. The times "
        f"are added up. *{g.SAME}* counts the replies that equal transformers'.",
        {ANSWERS: ".1f", EDITS: ".1f", g.SAME: "", g.KL: ".4f"},
    )
    prompts = {column: [conversations.templated(text) for text in texts] for column, texts in requests.items()}
    with bench.start_all(map(forgetful, RACERS), g.MODEL) as workers:
        exact = {engine.name: workers[engine.name] for engine in EXACT if engine.name in workers}
        answers = measure(workers, prompts[ANSWERS], speed, ANSWERS)
        edits = measure(exact, prompts[EDITS], speed, EDITS)
        for name in exact if g.REFERENCE.name in exact else ():
            expected, actual = (answers[each] + edits[each] for each in (g.REFERENCE.name, name))
            speed.put(name, g.SAME, metrics.agreement(expected, actual))
        g.measure_divergence(workers, g.Corpus(), speed)
    with bench.start_all([g.OURS, g.INT8], g.MODEL) as workers:
        turns = measure_turns(bench, workers)

    misses = measure_misses(bench, prompts[ANSWERS])
    return [speed, shares_of_limit(bench, prompts, speed), misses, turns, verdicts(targets(speed, misses, turns))]


def forgetful(engine: Engine) -> Engine:
    """The prompts share a system message, which the peers read anew each time."""
    return replace(engine, options={**engine.options, "prefix_cache_mb": 0}) if engine in OURS else engine


def measure(workers: Mapping[str, Worker], prompts: list[str], table: Table, column: str) -> dict[str, list[list[int]]]:
    warm_up = ([conversations.templated("Hello!")], 8)
    results = race(workers, "generate", warm_up, [([prompt], NEW_TOKENS) for prompt in prompts])
    tokens = {name: [reply.value[0].token_ids for reply in replies] for name, replies in results.items()}
    for name, replies in results.items():
        table.put(name, column, sum(map(len, tokens[name])) / sum(reply.seconds for reply in replies))
    return tokens


def measure_misses(bench: Bench, prompts: list[str]) -> Table:
    """One process runs both, since two would differ by more than is looked for."""
    caption = "modelyard-fp32 on the questions with `no_repeat_ngram_size=3`, under which every draft misses."
    table, seconds = Table(caption, {SPEED: ".1f"}, corner="Drafts"), dict.fromkeys(TRIES, 0.0)
    if bench.selects(MISSING):
        with bench.start(MISSING, g.MODEL) as worker:
            worker.call("generate", prompts[:1], 8)
            for prompt in prompts:
                for name in [*TRIES, *reversed(TRIES)]:
                    seconds[name] += worker.call("generate", [prompt], NEW_TOKENS, TRIES[name]).seconds
        for name, total in seconds.items():
            table.put(name, SPEED, 2 * len(prompts) * NEW_TOKENS / total)
    return table


def measure_turns(bench: Bench, workers: Mapping[str, Worker]) -> Table:
    table = Table(
        f"Time to the first token, after a message of {FIRST_TURN_TOKENS:,} tokens, and after the next, short one.",
        {FIRST: ".0f", SECOND: ".0f"},
    )
    corpus, workload = g.Corpus(), g.Workload("", 1, FIRST_TURN_TOKENS, 1)
    warm_up, *rounds = [(*corpus.prompts(workload), "Say that in one sentence.") for _ in range(bench.rounds + 1)]
    for name, replies in race(workers, "two_turns", warm_up, rounds).items():
        for place, column in enumerate((FIRST, SECOND)):
            table.put(name, column, 1000 * statistics.median(reply.value[place] for reply in replies))
    return table


def shares_of_limit(bench: Bench, prompts: Mapping[str, list[str]], speed: Table) -> Table:
    limits, tokenizer = Limits(bench, g.MODEL), load_tokenizer(g.MODEL)
    table = limits.table(list(prompts))
    for column, texts in prompts.items():
        length = statistics.mean(len(each.ids) for each in tokenizer.encode_batch(texts))
        for engine in OURS:
            if rate := speed.get(engine.name, column):
                least = limits.generating(engine.options["precision"], 1, length, NEW_TOKENS)
                table.put(engine.name, column, least * rate / NEW_TOKENS)
    return table


def targets(speed: Table, misses: Table, turns: Table) -> Iterator[Target]:
    def over(measure: str, column: str, engine: Engine, peers: list[str], bound: float) -> Target:
        return Target(measure, speed.ratio(column, engine.name, *peers), "at least", bound)

    # fp16 promises no exact tokens, so it is a rival only in a run in which it gave them all.
    rivals = {"the fastest fp32 peer": [peer.name for peer in g.FP32_PEERS]}
    if speed.get(HALF.name, g.SAME) == speed.get(g.REFERENCE.name, g.SAME):
        rivals[HALF.name] = [HALF.name]
    for label, peers in rivals.items():
        yield over(f"Answers: fp32 with a draft model over {label}", ANSWERS, DRAFTED, peers, 1.2)
        yield over(f"Edits: fp32 over {label}", EDITS, g.OURS, peers, 2)
    yield Target("Drafts that miss, over no drafts", misses.ratio(SPEED, *TRIES), "at least", 0.97)
    yield over("Answers: int8 over the fastest peer of its quality", ANSWERS, g.INT8, g.rivals_of_int8(speed), 1.1)
    yield over("Answers: int4 over llama.cpp-q4_0", ANSWERS, g.INT4, [g.llama_cpp("Q4_0").name], 0.9)
    yield Target("KL of modelyard-int4", speed.get(g.INT4.name, g.KL), "at most", 0.2, "{:.3f}")
    for name, row in turns.rows.items():
        yield Target(f"Second turn over first: {name}", row[SECOND] / row[FIRST], "at most", 0.1, "{:.3f}")
