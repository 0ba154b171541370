"""10,000 mixed requests to one server, of which a fifth are malformed, stalled or dropped. It measures no speed."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from benchmarks import data
from benchmarks.generators import SMALL as MODEL
from benchmarks.harness import Bench, Engine, log
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.servers import Server, encoded, modelyard_server
from benchmarks.suites.encoders import MINILM

ROUNDS = 10
ENGINES = [Engine("modelyard-serve", "modelyard:")]
PREFIX_MB = 64  # so that it is full early
MODELS = {"text-generation": {"source": MODEL, "prefix_cache_mb": PREFIX_MB}, "sentence-embedding": MINILM}

REQUESTS, CLIENTS, FAULTY_EVERY = 1000, 48, 5  # of a round
CLIENT_SECONDS, SETTLING_SECONDS = 2, 30
FAILED, WRONG, STUCK, LEAKED = "5xx or logged errors", "Wrong answers", "Stuck places and slots", "Stuck cache (bytes)"
PREFIXES, MEMORY, THREADS = "Prefix cache (MB)", "Memory (MB)", "Threads"
FAULTS = (FAILED, WRONG, STUCK, LEAKED)

_TAKEN = r"(?:queue|slots)\b"
_YES_OR_NO = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
_TOOL = {"type": "function", "function": {"name": "look_up"}}


def run(bench: Bench) -> Report:
    columns = dict.fromkeys((*FAULTS, PREFIXES, MEMORY, THREADS), ",.0f")
    table = Table(
        f"{MODEL} and MiniLM in int8, with {CLIENTS} clients and a prefix cache of {PREFIX_MB} MB.",
        columns,
        corner="Requests",
    )
    texts, wrong = [" ".join(pair.first.split()[:5]) for pair in data.stsb()], 0
    with modelyard_server(bench, MODELS, {"precision": "int8"}, client_seconds=CLIENT_SECONDS) as server:
        for sent in range(REQUESTS, REQUESTS * bench.rounds + 1, REQUESTS):
            wrong += send(server, texts, range(sent - REQUESTS, sent))
            table.rows[f"{sent:,}"] = row = {**settled(server), WRONG: wrong}
            log(f"{sent:,} requests: {row}")

    last = list(table.rows)[-1]
    full = next(sent for sent, row in table.rows.items() if row[PREFIXES] >= table.get(last, PREFIXES))
    growth = table.ratio(MEMORY, last, full) if full != last else float("inf")  # or it has not been seen to level off
    targets = [Target(each, max(row[each] for row in table.rows.values()), "at most", 0, "{}") for each in FAULTS]
    targets.append(Target(f"Memory at {last} over that at {full}, when the cache was full", growth, "at most", 1.05))
    return Report([table, verdicts(targets)])


def send(server: Server, texts: list[str], numbers: range) -> int:
    """How many of these requests did not get the answer that they should."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        wrong = [
            number
            for number, right in zip(numbers, pool.map(partial(mixed, server, texts), numbers), strict=True)
            if not right
        ]
    if wrong:
        log(f"wrong answers: {wrong}")
    return len(wrong)


def settled(server: Server) -> dict[str, float]:
    """With no request under way, the attention cache must hold nothing but prefixes."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while server.metrics()(_TAKEN) and time.monotonic() < deadline:
        time.sleep(0.1)
    metric = server.metrics()
    prefixes = metric('cache_bytes.*"prefixes"')
    return {
        FAILED: metric('requests_total.*status="5') + server.printed().count(" ERROR "),
        STUCK: metric(_TAKEN),
        LEAKED: metric('cache_bytes.*"used"') - prefixes,
        PREFIXES: prefixes / 1e6,
        MEMORY: server.megabytes(),
        THREADS: server.threads(),
    }


def mixed(server: Server, texts: list[str], number: int) -> bool:
    chance = random.Random(number)
    client = sound if number % FAULTY_EVERY else (malformed, stalled, dropped)[number % 3]
    return client(server, chance, *request(chance, texts))


def request(chance: random.Random, texts: list[str]) -> tuple[str, dict[str, Any]]:
    text, tokens, stream = chance.choice(texts), chance.randint(1, 4), chance.random() < 0.5
    generation, system = {"model": MODEL, "stream": stream}, "Be brief."
    more = chance.choice([{}, {"n": 2, "temperature": 1}, {"logprobs": 3}, {"stop": "."}])
    form = chance.choice([{}, {}, {"response_format": _YES_OR_NO}, {"tools": [_TOOL], "tool_choice": "required"}])
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    options = {"max_new_tokens": tokens, "num_beams": 1 if stream else 2}
    return chance.choices(
        [
            ("/v1/completions", {**generation, "prompt": text, "max_tokens": tokens, **more}),
            ("/v1/embeddings", {"model": MINILM, "input": chance.sample(texts, tokens)}),
            ("/v1/pipelines/text-generation", {"input": text, "options": options, "stream": stream}),
            ("/v1/chat/completions", {**generation, "messages": messages, "max_tokens": tokens, **form}),
            ("/v1/responses", {**generation, "instructions": system, "input": text, "max_output_tokens": tokens}),
        ],
        weights=[3, 3, 2, 1, 1],
    )[0]


def sound(server: Server, chance: random.Random, path: str, body: dict[str, Any]) -> bool:
    status, content = server.ask(path, body)
    ends = (b"data: [DONE]", b"event: response.completed", b"event: response.incomplete")
    return status == 200 and (not body.get("stream") or content.split(b"\n\n")[-2].startswith(ends))


def malformed(server: Server, chance: random.Random, path: str, body: dict[str, Any]) -> bool:
    faults = [json.dumps(body).encode()[:-5], b"[" * 5000, {**body, "logprobs": 500}, dict.fromkeys(body, -1)]
    return server.ask(path, chance.choice(faults))[0] == 400


def stalled(server: Server, chance: random.Random, path: str, body: dict[str, Any]) -> bool:
    """In its headers, in its body, or in reading a long answer. The server must end the connection."""
    if (place := chance.randrange(5)) < 4:
        part, answer = (slice(30), b"") if place < 2 else (slice(-1), b"HTTP/1.1 408")
        with server.stalled(encoded(path, body)[part]) as connection:
            return connection.recv(12) == answer
    with server.stalled(encoded("/v1/embeddings", {"model": MINILM, "input": ["a"] * 64})) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        time.sleep(2 * CLIENT_SECONDS)
        with response, suppress(http.client.IncompleteRead, ConnectionError):
            return not response.read()
    return response.status == 200


def dropped(server: Server, chance: random.Random, path: str, body: dict[str, Any]) -> bool:
    """A completion that would take a minute."""
    endless = {"model": MODEL, "prompt": "Once", "max_tokens": 4000, "min_tokens": 4000, "stream": body.get("stream")}
    with server.sent("/v1/completions", endless) as connection:
        if body.get("stream"):
            with connection.getresponse() as response:
                return response.readline().startswith(b"data: {")
        time.sleep(chance.uniform(0, 0.3))
    return True
