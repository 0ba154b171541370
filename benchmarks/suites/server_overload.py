"""The server at its limits: a burst of ten times its queue, and SIGTERM while its clients have stalled."""

import selectors
import signal
import socket
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.generators import SMALL as MODEL
from benchmarks.harness import Bench, Engine, log
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.servers import HOST, PATIENCE, Server, encoded, modelyard_server
from benchmarks.suites.encoders import MINILM
from benchmarks.workloads import Corpus, Workload

ROUNDS = 3
ENGINES = [Engine("modelyard-serve", "modelyard:")]
MODELS = {"text-generation": MODEL, "sentence-embedding": MINILM}

QUEUE, CLIENT_SECONDS = 128, 5
BURST = Workload("Burst", 10 * QUEUE, 8, 8)
SPREADS = {"At once": 0, "Over 2 s": 2}
PROBE_SECONDS = 0.02
SENT, ADMITTED, REFUSED, OTHER = "Sent within (ms)", "200", "429", "Other"
MEDIAN, SLOWEST, HEALTH, THREADS = "Median 429 (ms)", "Slowest 429 (ms)", "Slowest `/health` (ms)", "Most threads"


class Sent(NamedTuple):
    is_probe: bool
    at: float


def run(bench: Bench) -> Report:
    columns = dict.fromkeys((SENT, ADMITTED, REFUSED, OTHER, MEDIAN, SLOWEST, HEALTH, THREADS), ",.0f")
    caption = (
        f"{MODEL}, in bursts of {BURST.shape} against a queue of {QUEUE}. Each figure is the largest of the rounds."
    )
    table, corpus = Table(caption, columns, corner="Burst"), Corpus(MODEL)
    with modelyard_server(bench, MODELS, queue=QUEUE, client_seconds=CLIENT_SECONDS) as server:
        server.ask("/v1/completions", {"model": MODEL, "prompt": "Once", "max_tokens": 2})
        prompts = corpus.prompts(BURST)
        for name, spread in SPREADS.items():
            rounds = [burst(server, prompts, spread) for _ in range(bench.rounds)]
            table.rows[name] = {column: max(each[column] for each in rounds) for column in columns}
            log(f"{name}: {rounds}")
        seconds = stop(server)

    def worst(column: str) -> float:
        return max(row[column] for row in table.rows.values())

    targets = [
        *(
            Target(f"{name}: {column.removesuffix(' (ms)').lower()}", row[column], "at most", 100, "{:,.0f} ms")
            for name, row in table.rows.items()
            for column in (SLOWEST, HEALTH)
        ),
        Target("Threads", worst(THREADS), "below", 64, "{}"),
        Target("Answers other than 200 and 429", worst(OTHER), "at most", 0, "{}"),
        Target(
            f"SIGTERM to exit, with `client_seconds={CLIENT_SECONDS}`",
            seconds,
            "at most",
            CLIENT_SECONDS + 5,
            "{:.1f} s",
        ),
    ]
    return Report([table, verdicts(targets)])


def burst(server: Server, prompts: list[str], seconds: float) -> dict[str, float]:
    """One thread sends them over that time, each on a new connection. It probes /health until all are answered."""
    lengths = {"max_tokens": BURST.new_tokens, "min_tokens": BURST.new_tokens}
    unsent = [encoded("/v1/completions", {"model": MODEL, "prompt": prompt, **lengths}) for prompt in prompts]
    waits: dict[str, list[float]] = defaultdict(list)  # in ms, by status
    threads, probe_at, start, last = 0, 0.0, time.perf_counter(), 0.0
    with selectors.DefaultSelector() as selector, ExitStack() as connections:

        def send(request: bytes, *, is_probe: bool) -> float:
            sent, connection = Sent(is_probe, time.perf_counter()), connections.enter_context(socket.socket())
            connection.connect((HOST, server.port))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, sent)
            return sent.at

        while unsent or selector.get_map():
            due = start + seconds * (1 - len(unsent) / len(prompts))
            if unsent and time.perf_counter() >= due:
                last = send(unsent.pop(), is_probe=False)
            if time.perf_counter() > probe_at:
                probe_at = send(encoded("/health"), is_probe=True) + PROBE_SECONDS
                threads = max(threads, server.threads())
            for (connection, _, _, sent), _ in selector.select(due - time.perf_counter() if unsent else PROBE_SECONDS):
                status = connection.recv(4096)[9:12].decode()
                waits[HEALTH if sent.is_probe and status == "200" else status].append(
                    1000 * (time.perf_counter() - sent.at)
                )
                selector.unregister(connection)
    probes, admitted, refused = (waits.pop(key) for key in (HEALTH, ADMITTED, REFUSED))
    return {
        SENT: 1000 * (last - start),
        ADMITTED: len(admitted),
        REFUSED: len(refused),
        OTHER: sum(map(len, waits.values())),
        MEDIAN: statistics.median(refused),
        SLOWEST: max(refused),
        HEALTH: max(probes),
        THREADS: threads,
    }


def stop(server: Server) -> float:
    """The seconds from SIGTERM to the exit, with a client stalled in its headers, its body, an answer and a stream."""
    embeddings = encoded("/v1/embeddings", {"model": MINILM, "input": ["a"] * 2048})
    endless = {"max_new_tokens": 4000, "min_new_tokens": 4000}
    stream = encoded("/v1/pipelines/text-generation", {"input": "Once", "options": endless, "stream": True})
    with ExitStack() as connections:
        for request in (embeddings, stream):
            connections.enter_context(server.stalled(request)).recv(1)
        for part in (stream[:20], stream[:-1]):
            connections.enter_context(server.stalled(part))
        time.sleep(0.2)
        if (places := server.metrics()(r"queue\b")) != 3:
            sys.exit(f"The stalled clients hold {places} places in the queue, and should hold 3")
        start = time.perf_counter()
        server.process.send_signal(signal.SIGTERM)
        if server.process.wait(PATIENCE):
            sys.exit(f"The server did not stop cleanly:\n{server.printed()[-2000:]}")
        return time.perf_counter() - start
