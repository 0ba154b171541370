"""SmolLM2-135M in fp32 over HTTP, on loopback: one client, eight clients, and a long run of mixed requests.

The peer is llama.cpp's `llama-server`, from the PATH or from MODELYARD_BENCH_LLAMA_SERVER. Compile it for this
processor: a portable build, such as conda-forge's, has no AVX and would flatter modelyard.
"""

import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import data
from benchmarks.generators import NO_REUSE
from benchmarks.generators import SMALL as MODEL
from benchmarks.harness import LONGEST_SPIN, Bench, Engine, Reply, Turn, Worker, log
from benchmarks.races import Race, race
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.servers import Server, llama_server, started
from benchmarks.suites.encoders import MINILM
from benchmarks.workloads import Corpus, Workload

ROUNDS = 5
SETTINGS = {"default settings": {}, "`prefix_cache_mb=16`": {"prefix_cache_mb": 16}}  # the second fills early
DIRECT = Engine("modelyard-direct", "modelyard:Generator", {"precision": "fp32", **NO_REUSE})
OURS = Engine("modelyard-serve", "modelyard:")
PEER = Engine("llama-server", "llama_server:Converter", {"precision": "F32"})
ENGINES = [DIRECT, OURS, PEER, OURS.control()]

LOAD = Workload("Eight prompts", 8, 32, 64)
MIXED_REQUESTS, MIXED_CLIENTS, MIXED_PARTS = 2000, 16, 4
FAULTY_EVERY = 5
SETTLING_SECONDS = 10

ONE, EIGHT, SAME = "One client", "Eight clients", "Same text as alone"
FAILED, WRONG, STUCK, MEMORY = "5xx", "Other wrong answers", "Stuck", "Memory (MB)"


class Client(NamedTuple):
    server: Server
    endless: Mapping[str, Any]  # this server's way to forbid the end token

    def complete(self, prompt: str) -> str:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": LOAD.new_tokens, "temperature": 0, **self.endless}
        events = self.server.events("/v1/completions", {**body, "stream_options": {"include_usage": True}})
        usage = events[-1]["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (LOAD.prompt_tokens, LOAD.new_tokens):
            sys.exit(f"A server did not do the work of {LOAD.shape}: its usage was {usage}")
        return "".join(choice["text"] for event in events for choice in event["choices"])


def run(bench: Bench) -> Report:
    with ExitStack() as stack:
        clients = {}
        if bench.selects(PEER):
            clients[PEER.name] = Client(stack.enter_context(peer(bench)), {"ignore_eos": True, "cache_prompt": False})
        direct = stack.enter_context(bench.start_all([DIRECT], MODEL)).get(DIRECT.name)
        for engine in filter(bench.selects, (OURS, OURS.control())):
            server = stack.enter_context(ours(bench, NO_REUSE))  # each prompt is sent twice
            clients[engine.name] = Client(server, {"min_tokens": LOAD.new_tokens})
        result = race_clients(bench, direct, clients)
    tables, targets = [speed_table(result, clients)], speed_targets(result)
    for label, settings in SETTINGS.items() if bench.selects(OURS) and not bench.speed_only else ():
        with ours(bench, settings) as server:
            tables.append(measure_mixed(server, label))
        targets += mixed_targets(tables[-1], label)
    return Report([*tables, verdicts(targets)])


@contextmanager
def ours(bench: Bench, writer: Mapping[str, int]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        configs = {Path(folder, "writer.json"): "text-generation", Path(folder, "embedder.json"): "sentence-embedding"}
        for (path, task), model in zip(configs.items(), ({"source": MODEL, **writer}, MINILM), strict=True):
            path.write_text(json.dumps({"task": task, "device": "cpu", "model": model}))
        settings = ["--set", f"threads={bench.threads}", "--set", "precision=fp32"]
        with started([sys.executable, "-P", "-m", "modelyard", "serve", *configs, *settings]) as server:
            yield server


def peer(bench: Bench) -> AbstractContextManager[Server]:
    batching = ["--parallel", LOAD.streams, "--cont-batching", "--ctx-size", 256 * LOAD.streams]
    return llama_server(bench, PEER, MODEL, *batching)


def race_clients(bench: Bench, direct: Worker | None, clients: Mapping[str, Client]) -> Race:
    def send(complete: Callable[[str], Any], at_once: int, prompts: list[str]) -> Reply:
        time.sleep(LONGEST_SPIN)
        start = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            return Reply(list(pool.map(complete, prompts)), time.perf_counter() - start)

    turns: dict[str, Turn] = {}
    if direct:
        turns[DIRECT.name] = partial(send, lambda prompt: direct.call("generate", [prompt], LOAD.new_tokens), 1)
    for name, client in clients.items():
        turns[name] = partial(send, client.complete, 1)
        turns[together(name)] = partial(send, client.complete, LOAD.streams)
    warm_up, *rounds = Corpus(MODEL).schedule([LOAD], bench.rounds)[LOAD]
    return race(turns, (warm_up,), [(prompts,) for prompts in rounds])


def together(name: str) -> str:
    return f"eight clients of {name}"


def same_texts(result: Race, name: str) -> list[bool]:
    """Whether each text of the eight clients is the one that a client gets alone."""
    rounds = zip(result.replies[name], result.replies[together(name)], strict=True)
    return [a == b for alone, beside in rounds for a, b in zip(alone.value, beside.value, strict=True)]


def speed_table(result: Race, servers: Iterable[str]) -> Table:
    table = Table(
        f"{MODEL} in fp32, greedy, {LOAD.shape}, in tokens a second with the prompts' time included. One client "
        "sends the eight prompts in turn, and eight clients send them at once. The servers stream.",
        {ONE: ".1f", EIGHT: ".1f", SAME: ""},
    )
    if DIRECT.name in result.replies:
        table.put(DIRECT.name, ONE, result.speed(DIRECT.name, LOAD.counted_tokens))
    for name in servers:
        same = same_texts(result, name)
        table.put(name, ONE, result.speed(name, LOAD.counted_tokens))
        table.put(name, EIGHT, result.speed(together(name), LOAD.counted_tokens))
        table.put(name, SAME, f"{sum(same)} of {len(same)}")
    return table


def measure_mixed(server: Server, label: str) -> Table:
    columns = {FAILED: "d", WRONG: "d", STUCK: "d", MEMORY: ".0f"}
    table = Table(f"Mixed requests from {MIXED_CLIENTS} clients, with {label}.", columns, corner="Requests")
    texts = [" ".join(pair.first.split()[:5]) for pair in data.stsb()]
    step, wrong = MIXED_REQUESTS // MIXED_PARTS, 0
    with ThreadPoolExecutor(MIXED_CLIENTS) as pool:
        for sent in range(step, MIXED_REQUESTS + 1, step):
            wrong += sum(not right for right in pool.map(lambda n: mixed(server, n, texts), range(sent - step, sent)))
            deadline = time.monotonic() + SETTLING_SECONDS
            while (stuck := metric(server, "(?:slots|queue)")) and time.monotonic() < deadline:
                time.sleep(0.1)
            failed = metric(server, r'requests_total\{.*status="5')
            table.rows[f"{sent:,}"] = {FAILED: failed, WRONG: wrong, STUCK: stuck, MEMORY: server.megabytes()}
            log(f"{sent:,} mixed requests: {table.rows[f'{sent:,}']}")
    return table


def mixed(server: Server, number: int, texts: list[str]) -> bool:
    """Send the request that has this number. Returns whether it got the answer that it should."""
    chance = random.Random(number)
    text, tokens, stream = chance.choice(texts), chance.randint(1, 4), chance.random() < 0.5
    generation = {"model": MODEL, "max_tokens": tokens, "stream": stream}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    path, body = chance.choices(
        [
            ("/v1/completions", {**generation, "prompt": text}),
            ("/v1/embeddings", {"model": MINILM, "input": chance.sample(texts, tokens)}),
            ("/v1/pipelines/text-generation", {"input": text, "options": {"max_new_tokens": tokens}, "stream": stream}),
            ("/v1/chat/completions", {**generation, "messages": messages}),
        ],
        weights=[3, 3, 2, 1],
    )[0]
    if number % FAULTY_EVERY:
        status, content = server.ask(path, body)
        return status == 200 and (not body.get("stream") or content.endswith(b"data: [DONE]\n\n"))
    if number % (2 * FAULTY_EVERY):
        faults = [json.dumps(body).encode()[:-5], b"[" * 5000, {**body, "logprobs": 500}, dict.fromkeys(body, -1)]
        return server.ask(path, chance.choice(faults))[0] == 400
    endless = {**generation, "prompt": text, "max_tokens": 4000, "min_tokens": 4000}
    with server.sent("/v1/completions", endless) as connection:
        if stream:
            with connection.getresponse() as response:
                return response.readline().startswith(b"data: {")
        time.sleep(chance.uniform(0, 0.3))
    return True


def metric(server: Server, pattern: str) -> int:
    values = re.findall(rf"^modelyard_{pattern}.* (\S+)$", server.ask("/metrics")[1].decode(), re.MULTILINE)
    return round(sum(map(float, values)))


def speed_targets(result: Race) -> list[Target]:
    eight = together(OURS.name)
    differing = same_texts(result, OURS.name).count(False) if OURS.name in result.replies else None
    return [
        Target("One client, over a direct call", result.compare(OURS.name, [DIRECT.name]), "at least", 0.95),
        Target("Eight clients, over one", result.compare(eight, [OURS.name]), "at least", 3),
        Target("Texts that differ from the one that a client gets alone", differing, "at most", 0, "{:.0f}"),
        Target(f"Eight clients, over {PEER.name}", result.compare(eight, [together(PEER.name)]), "at least", 1.25),
    ]


def mixed_targets(mixed: Table, label: str) -> list[Target]:
    first, *_, last = mixed.rows
    faults = sum(mixed.get(last, column) for column in (FAILED, WRONG, STUCK))
    growth = mixed.ratio(MEMORY, last, first)
    return [
        Target(f"5xx, wrong or stuck after {last} requests, with {label}", faults, "at most", 0, "{:.0f}"),
        Target(f"Memory after {last} requests over that after {first}, with {label}", growth, "at most", 1.05),
    ]
