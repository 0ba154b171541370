"""SmolLM2-135M in fp32 over HTTP, on loopback: one client, eight clients, and a long run of mixed requests.

The peer is llama.cpp's `llama-server`, from the PATH or from MODELYARD_BENCH_LLAMA_SERVER. Compile it for this
processor: a portable build, such as conda-forge's, has no AVX and would flatter modelyard.
"""

import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import data
from benchmarks.generators import MODEL, Corpus, Workload
from benchmarks.harness import PAUSE_SECONDS, Bench, Engine, Worker, log
from benchmarks.report import Table, Target, verdicts
from benchmarks.servers import Server, started
from benchmarks.suites.encoders import MINILM

NO_REUSE = {"prefix_cache_mb": 0}  # each prompt is sent twice, and the peer keeps none either
SETTINGS = {"default settings": {}, "`prefix_cache_mb=16`": {"prefix_cache_mb": 16}}  # the second fills early
DIRECT = Engine("modelyard-direct", "modelyard:Generator", {"precision": "fp32", **NO_REUSE})
OURS = Engine("modelyard-serve", "modelyard:")
PEER = Engine("llama-server", "llama_server:Converter")
ENGINES = [DIRECT, OURS, PEER]

LOAD = Workload("8 x (32 in, 64 out)", 8, 32, 64)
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
            sys.exit(f"A server did not do the work of {LOAD.name}: its usage was {usage}")
        return "".join(choice["text"] for event in events for choice in event["choices"])


def run(bench: Bench) -> list[Table]:
    with ExitStack() as stack:
        clients = {}
        if bench.selects(PEER):
            clients[PEER.name] = Client(stack.enter_context(peer(bench)), {"ignore_eos": True, "cache_prompt": False})
        direct = stack.enter_context(bench.start_all([DIRECT], MODEL)).get(DIRECT.name)
        if bench.selects(OURS):
            server = stack.enter_context(ours(bench, NO_REUSE))
            clients = {OURS.name: Client(server, {"min_tokens": LOAD.new_tokens}), **clients}
        speed = measure_speed(bench, direct, clients)
    tables, targets = [speed], speed_targets(speed)
    for label, settings in SETTINGS.items() if bench.selects(OURS) else ():
        with ours(bench, settings) as server:
            tables.append(measure_mixed(server, label))
        targets += mixed_targets(tables[-1], label)
    return [*tables, verdicts(targets)]


@contextmanager
def ours(bench: Bench, writer: Mapping[str, int]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        configs = {Path(folder, "writer.json"): "text-generation", Path(folder, "embedder.json"): "sentence-embedding"}
        for (path, task), model in zip(configs.items(), ({"source": MODEL, **writer}, MINILM), strict=True):
            path.write_text(json.dumps({"task": task, "device": "cpu", "model": model}))
        settings = ["--set", f"threads={bench.threads}", "--set", "precision=fp32"]
        with started([sys.executable, "-P", "-m", "modelyard", "serve", *configs, *settings]) as server:
            yield server


@contextmanager
def peer(bench: Bench) -> Iterator[Server]:
    program = shutil.which(os.environ.get("MODELYARD_BENCH_LLAMA_SERVER", "llama-server"))
    if program is None:
        sys.exit("Build llama.cpp and set MODELYARD_BENCH_LLAMA_SERVER to its llama-server, or pass --only modelyard")
    with bench.start(PEER, MODEL) as converter:
        file = converter.call("convert").value
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    bench.versions[PEER.name] = re.search(r"version: (.+)", version.stdout + version.stderr)[1]
    batching = ["--parallel", LOAD.streams, "--cont-batching", "--ctx-size", 256 * LOAD.streams, "--cache-ram", 0]
    loading = ["--model", file, "--load-mode", "none"]  # mapped weights can be evicted between its turns
    with started([program, *loading, "--threads", bench.threads, *batching]) as server:
        yield server


def measure_speed(bench: Bench, direct: Worker | None, clients: Mapping[str, Client]) -> Table:
    table = Table(
        f"{MODEL} in fp32, greedy, {LOAD.name}, in tokens a second with the prompts' time included. One client "
        "sends the eight prompts in turn, and eight clients send them at once. The servers stream.",
        {ONE: ".1f", EIGHT: ".1f", SAME: ""},
    )
    corpus = Corpus()
    alone = {DIRECT.name: lambda prompt: direct.call("generate", [prompt], LOAD.new_tokens)} if direct else {}
    alone |= {name: client.complete for name, client in clients.items()}
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    same: dict[str, list[bool]] = defaultdict(list)

    def timed(name: str, column: str, work: Iterator[Any]) -> list[Any]:
        start = time.perf_counter()
        values = list(work)
        seconds[name, column].append(time.perf_counter() - start)
        log(f"{name}, {column.lower()}: {seconds[name, column][-1]:.2f} s")
        time.sleep(PAUSE_SECONDS)
        return values

    def together(client: Client, prompts: list[str]) -> Iterator[str]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            yield from pool.map(client.complete, prompts)

    warm_up = corpus.prompts(LOAD)
    for name, complete in alone.items():
        list(together(clients[name], warm_up) if name in clients else map(complete, warm_up[:1]))
    os.sync()
    for _ in range(bench.rounds):
        prompts = corpus.prompts(LOAD)
        for name, complete in alone.items():
            texts = timed(name, ONE, map(complete, prompts))
            if name in clients:
                beside = timed(name, EIGHT, together(clients[name], prompts))
                same[name] += [one == other for one, other in zip(texts, beside, strict=True)]
    for (name, column), times in seconds.items():
        table.put(name, column, LOAD.counted_tokens / statistics.median(times))
    for name, matches in same.items():
        table.put(name, SAME, f"{sum(matches)} of {len(matches)}")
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
        faults = [json.dumps(body).encode()[:-5], b"[" * 5000, {**body, "logprobs": 5}, dict.fromkeys(body, -1)]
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


def speed_targets(speed: Table) -> list[Target]:
    one, eight, same = (speed.get(OURS.name, column) for column in (ONE, EIGHT, SAME))
    differing = same and int(same.split()[-1]) - int(same.split()[0])
    return [
        Target("One client, over a direct call", speed.ratio(ONE, OURS.name, DIRECT.name), "at least", 0.95),
        Target("Eight clients, over one", eight and eight / one, "at least", 3),
        Target("Texts that differ from the one that a client gets alone", differing, "at most", 0, "{:.0f}"),
        Target(f"Eight clients, over {PEER.name}", speed.ratio(EIGHT, OURS.name, PEER.name), "at least", 1.25),
    ]


def mixed_targets(mixed: Table, label: str) -> list[Target]:
    first, *_, last = mixed.rows
    faults = sum(mixed.get(last, column) for column in (FAILED, WRONG, STUCK))
    growth = mixed.ratio(MEMORY, last, first)
    return [
        Target(f"5xx, wrong or stuck after {last} requests, with {label}", faults, "at most", 0, "{:.0f}"),
        Target(f"Memory after {last} requests over that after {first}, with {label}", growth, "at most", 1.05),
    ]
