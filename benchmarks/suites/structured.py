"""SmolLM2-135M under a grammar: extraction beside llama.cpp's server, and the cost of one that saves nothing."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import records
from benchmarks.generators import NO_DRAFTS, NO_REUSE
from benchmarks.generators import SMALL as MODEL
from benchmarks.harness import CONTROL, Bench, Engine, Reply, Turn, Worker, log, settle
from benchmarks.races import Race, race
from benchmarks.ratios import Difference, Ratio
from benchmarks.report import Report, Table, Target, leads, verdicts
from benchmarks.servers import Server, llama_server, started
from benchmarks.workloads import Corpus, Workload

ROUNDS = 11
LOOKUP = Engine("modelyard-serve-lookup", "modelyard:", NO_REUSE)
PLAIN = Engine("modelyard-serve", "modelyard:", {**NO_REUSE, **NO_DRAFTS})
SERVED = [LOOKUP, PLAIN, LOOKUP.control()]
PEERS = {
    "llama-server-f16": [],
    "llama-server-f16-lookup": [
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        2,
        "--spec-ngram-simple-size-m",
        4,
    ],
}
CONVERTERS = [Engine(name, "llama_server:Converter", {"precision": "F16"}) for name in PEERS]
DIRECT = Engine("modelyard-direct", "modelyard:ConstrainedGenerator", {"precision": "fp32", **NO_REUSE, **NO_DRAFTS})
ENGINES = [*SERVED, *CONVERTERS, DIRECT, DIRECT.control()]

MOST_TOKENS = 256
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "strict": True, "schema": records.SCHEMA}}
TOKENS, RECORDS, LENGTH, VALID = "Tokens a second", "Records a second", "Tokens a record", "Valid"

# These targets are a few percent of a call, so they get more and shorter rounds than extraction does.
# A bound keeps llguidance from reusing a mask. It has a shortcut for the characters of a JSON string, and none for
# the second pattern, for which it walks the whole vocabulary.
UNFORCED = {"no quotes": '[^"]{0,2000}', "no braces": "[^{}]{0,2000}"}
WORKLOADS = (Workload("One stream", 1, 8, 32), Workload("Eight streams", 8, 8, 24))
UNFORCED_ROUNDS, FIRST_TOKEN_ROUNDS = 2, 4  # for each round of extraction
SHORT_PROMPT, CALLS = "Order", 4
FREE, NEW, CACHED = "free text", "a new schema", "a cached schema"
FIRST = "First token (ms)"


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int


def run(bench: Bench) -> Report:
    bench.rounds = min(bench.rounds, len(records.MESSAGES))
    with ExitStack() as stack:
        servers = {each.name: stack.enter_context(serving(bench, each)) for each in filter(bench.selects, SERVED)}
        for engine in filter(bench.selects, CONVERTERS):
            settings = ["--parallel", 1, "--ctx-size", 1024, "--no-cache-prompt", *PEERS[engine.name]]
            servers[engine.name] = stack.enter_context(llama_server(bench, engine, MODEL, *settings))
        extraction = race_extraction(servers, records.MESSAGES[: bench.rounds])
    with bench.start_all([DIRECT, DIRECT.control()], MODEL) as workers:
        prompts = Corpus(MODEL).schedule(WORKLOADS, UNFORCED_ROUNDS * bench.rounds)
        unforced = {each: each.race(unforced_turns(workers), prompts[each]) for each in WORKLOADS}
        first = race_first_tokens(workers, FIRST_TOKEN_ROUNDS * bench.rounds)

    by_token = per_token(extraction)
    over_peer = by_token.compare(LOOKUP.name, PEERS)
    ours = [reply.value.text for each in SERVED for reply in extraction.replies.get(each.name, ())]
    invalid = sum(not records.is_valid(text) for text in ours) if ours else None
    targets = [
        Target("Extraction, over free text", by_token.compare(LOOKUP.name, [free(LOOKUP.name)]), "at least", 1.3),
        Target("The same without drafts", by_token.compare(PLAIN.name, [free(PLAIN.name)]), "at least", 1.3),
        Target("Extraction, over llama-server", over_peer, "at least", 2),
        Target("The same in records a second", extraction.compare(LOOKUP.name, PEERS), "at least", 2),
        Target("modelyard's records that are not valid", invalid, "at most", 0, "{}"),
        *(
            Target(f"Nothing forced ({name}), {each.name.lower()}", result.compare(name, [FREE]), "at least", 0.95)
            for name in UNFORCED
            for each, result in unforced.items()
        ),
        Target(f"Added to the first token by {NEW}", added(first, NEW), "at most", 20, "{:.1f} ms"),
        Target(f"Added to the first token by {CACHED}", added(first, CACHED), "at most", 2, "{:.1f} ms"),
    ]
    tables = [extraction_table(extraction), cost_table(unforced, first), verdicts(targets)]
    return Report(tables, [leads({"SmolLM2-135M, fp32, extraction into a JSON Schema": over_peer})])


@contextmanager
def serving(bench: Bench, engine: Engine) -> Iterator[Server]:
    settings = {"threads": bench.threads, "precision": "fp32", **engine.options}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "writer.json")
        config.write_text(json.dumps({"task": "text-generation", "device": "cpu", "model": MODEL}))
        options = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        with started([sys.executable, "-P", "-m", "modelyard", "serve", config, *options]) as server:
            yield server


def ask(server: Server, message: str, **options: Any) -> Reply:
    body = {"model": MODEL, "messages": records.conversation(message), "temperature": 0, **options}
    start = time.perf_counter()
    status, content = server.ask("/v1/chat/completions", body)
    seconds = time.perf_counter() - start
    if status != 200:
        sys.exit(f"A server answered {status}: {content.decode()}")
    settle(server.process)
    answer = json.loads(content)
    text, usage = answer["choices"][0]["message"]["content"], answer["usage"]
    return Reply(Answer(text, usage["prompt_tokens"], usage["completion_tokens"]), seconds)


def extract(server: Server, message: str) -> Reply:
    return ask(server, message, response_format=RESPONSE_FORMAT, max_tokens=MOST_TOKENS)


def write_freely(server: Server, lengths: Mapping[str, int], message: str) -> Reply:
    return ask(server, message, min_tokens=lengths[message], max_tokens=lengths[message])


def free(name: str) -> str:
    return f"{name}, {FREE}"


def race_extraction(servers: Mapping[str, Server], messages: list[str]) -> Race:
    log("Extraction")
    turns: dict[str, Turn] = {name: partial(extract, server) for name, server in servers.items()}
    if ours := [each.name for each in (LOOKUP, PLAIN) if each.name in servers]:
        # Drafts do not change the text, so either server gives the lengths of the records.
        lengths = {each: extract(servers[ours[0]], each).value.tokens for each in (records.WARM_UP, *messages)}
        turns |= {free(name): partial(write_freely, servers[name], lengths) for name in ours}
    result = race(turns, (records.WARM_UP,), [(message,) for message in messages])
    for replies in zip(*result.replies.values(), strict=True):
        answers = {name: reply.value for name, reply in zip(result.replies, replies, strict=True)}
        read = {answer.prompt_tokens for answer in answers.values()}
        if len(read) > 1 or any(answers[name].tokens != answers[free(name)].tokens for name in ours):
            sys.exit(f"The servers did not do the same work: {answers}")
    return result


def per_token(result: Race) -> Race:
    """The same race in seconds a token, since engines write a record in different numbers of tokens."""
    return Race(
        {
            name: [reply._replace(seconds=reply.seconds / reply.value.tokens) for reply in replies]
            for name, replies in result.replies.items()
        }
    )


def extraction_table(result: Race) -> Table:
    table = Table(
        f"{MODEL}, extracting a record of {len(records.SCHEMA['properties'])} fields over HTTP, with the prompt's "
        "time included. A round is one message.",
        {TOKENS: ".1f", RECORDS: ".2f", LENGTH: ".0f", VALID: ""},
    )
    table.put_speeds(TOKENS, per_token(result), 1)
    for name, replies in result.replies.items():
        table.put(name, LENGTH, statistics.median(reply.value.tokens for reply in replies))
        if not name.endswith(FREE):
            table.put(name, RECORDS, result.speed(name, 1))
            table.put(name, VALID, share(records.is_valid(reply.value.text) for reply in replies))
    return table


def free_turns(workers: Mapping[str, Worker]) -> Iterator[tuple[str, Worker]]:
    for name, worker in workers.items():
        yield FREE + CONTROL * name.endswith(CONTROL), worker


def unforced_turns(workers: Mapping[str, Worker]) -> dict[str, Turn]:
    turns: dict[str, Turn] = {name: partial(worker.turn, "generate") for name, worker in free_turns(workers)}
    if worker := workers.get(DIRECT.name):
        turns |= {name: partial(worker.turn, "generate_matching", regex) for name, regex in UNFORCED.items()}
    return turns


def race_first_tokens(workers: Mapping[str, Worker], rounds: int) -> Race:
    """Each reply's value is in seconds. The warm-up is the tokenizer's first use, and caches the schema."""

    def turn(worker: Worker, options: Iterator[Mapping[str, Any]]) -> Reply:
        return worker.turn("first_token", SHORT_PROMPT, list(itertools.islice(options, CALLS)))

    log("First token")
    turns: dict[str, Turn] = {name: partial(turn, worker, itertools.repeat({})) for name, worker in free_turns(workers)}
    if worker := workers.get(DIRECT.name):
        turns[CACHED] = partial(turn, worker, itertools.repeat({"schema": records.SCHEMA}))
        turns[NEW] = partial(turn, worker, ({"schema": records.renamed(number)} for number in itertools.count()))
    return race(turns, (), [()] * rounds)


def added(first: Race, name: str) -> Difference | None:
    """In milliseconds, over free text in the same round."""

    def over_free(name: str) -> Ratio | None:
        pairs = list(zip(first.replies.get(name, ()), first.replies.get(FREE, ()), strict=False))
        return Ratio.of(1000 * (ours.value - theirs.value) for ours, theirs in pairs) if pairs else None

    return Difference(spread, over_free(FREE + CONTROL), FREE) if (spread := over_free(name)) else None


def cost_table(unforced: Mapping[Workload, Race], first: Race) -> Table:
    rounds = max(result.rounds for result in unforced.values())
    table = Table(
        f"Direct calls without drafts, in tokens a second on {' and '.join(each.shape for each in unforced)}, over "
        f"{rounds} rounds. The first token follows a prompt of one token, over {first.rounds} rounds of {CALLS} calls.",
        {**{each.name: ".1f" for each in unforced}, FIRST: ".1f"},
        corner="Form",
    )
    for workload, result in unforced.items():
        table.put_speeds(workload.name, result, workload.counted_tokens)
    for name, replies in first.replies.items():
        table.put(name, FIRST, 1000 * statistics.median(reply.value for reply in replies))
    return table


def share(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"
