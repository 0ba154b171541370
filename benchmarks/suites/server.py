"""SmolLM2-135M over HTTP, on loopback: one client beside a direct call, and 8 and 32 beside llama.cpp's server.

That is `llama-server`, from the PATH or from MODELYARD_BENCH_LLAMA_SERVER. Compile it for this processor: a portable
build, such as conda-forge's, has no AVX and would flatter modelyard.
"""

import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from benchmarks.generators import NO_DRAFTS, NO_REUSE
from benchmarks.generators import SMALL as MODEL
from benchmarks.harness import Bench, Engine, Reply, Turn, settle
from benchmarks.races import Race, race
from benchmarks.report import Report, Table, Target, verdicts
from benchmarks.servers import Server, llama_server, modelyard_server
from benchmarks.workloads import WARM_UP_TOKENS, Corpus, Workload

ROUNDS = 5
PLAIN = {**NO_DRAFTS, **NO_REUSE}
DIRECT = Engine("modelyard-direct-fp32", "modelyard:Generator", {"precision": "fp32", **PLAIN})
FP32, INT8 = (Engine(f"modelyard-serve-{each}", "modelyard:", {"precision": each}) for each in ("fp32", "int8"))
F32, F16, Q8_0 = (
    Engine(f"llama-server-{each.lower()}", "llama_server:Converter", {"precision": each})
    for each in ("F32", "F16", "Q8_0")
)
OURS, PEERS = [FP32, FP32.control(), INT8], [F32, F16, Q8_0]
RIVALS = {FP32.name: [F32.name, F16.name], INT8.name: [Q8_0.name]}
ENGINES = [DIRECT, *OURS, *PEERS]

ONE = Workload("One client", 1, 32, 64)
MANY = [Workload(f"{count} clients", count, 32, 32) for count in (8, 32)]
ROUNDS_OF_ONE = 4  # for each round of the others, since its target is a few percent


class Client(NamedTuple):
    server: Server
    is_peer: bool

    def complete(self, prompt: str, new_tokens: int) -> tuple[str, Mapping[str, Any]]:
        endless = {"ignore_eos": True, "cache_prompt": False} if self.is_peer else {"min_tokens": new_tokens}
        body = {"model": MODEL, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0, **endless}
        events = self.server.events("/v1/completions", {**body, "stream_options": {"include_usage": True}})
        return "".join(choice["text"] for event in events for choice in event["choices"]), events[-1]["usage"]

    def turn(self, load: Workload, prompts: list[str], new_tokens: int) -> Reply:
        """Each prompt comes from a client of its own, all at once."""
        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = list(pool.map(partial(self.complete, new_tokens=new_tokens), prompts))
        seconds = time.perf_counter() - start
        for _, usage in answers:
            if (usage["prompt_tokens"], usage["completion_tokens"]) != (load.prompt_tokens, new_tokens):
                sys.exit(f"A server did not do the work of {load.shape}: its usage was {usage}")
        settle(self.server.process)
        return Reply([text for text, _ in answers], seconds)


def run(bench: Bench) -> Report:
    corpus, most = Corpus(MODEL), MANY[-1].streams
    prompts = corpus.schedule(MANY, bench.rounds) | corpus.schedule([ONE], ROUNDS_OF_ONE * bench.rounds)
    with ExitStack() as stack:
        clients = {}
        for engine in filter(bench.selects, OURS):
            server = modelyard_server(bench, {"text-generation": MODEL}, {**engine.options, **PLAIN})
            clients[engine.name] = Client(stack.enter_context(server), is_peer=False)
        workers = stack.enter_context(bench.start_all([DIRECT], MODEL))
        for engine in filter(bench.selects, PEERS):
            server = llama_server(bench, engine, MODEL, "--parallel", most, "--cont-batching", "--ctx-size", 256 * most)
            clients[engine.name] = Client(stack.enter_context(server), is_peer=True)
        races = {}
        for load in (ONE, *MANY):
            names = clients.keys() & {FP32.name, FP32.control().name} if load is ONE else clients.keys()
            turns = {name: partial(worker.turn, "generate") for name, worker in workers.items()}
            turns |= {name: partial(client.turn, load) for name, client in clients.items() if name in names}
            races[load] = race_at(load, turns, prompts[load])
        differing = differing_texts(clients.get(FP32.name), races[MANY[0]], prompts[MANY[0]][1])

    shapes = ", ".join(load.shape for load in races)
    table = Table(f"{MODEL}, in tokens a second, on {shapes}.", {load.name: ".1f" for load in races})
    for load, result in races.items():
        table.put_speeds(load.name, result, load.counted_tokens)
    targets = [Target("One client, over a direct call", races[ONE].compare(FP32.name, [DIRECT.name]), "at least", 0.97)]
    targets += [
        Target(
            f"{each.options['precision']}: {load.name}",
            races[load].compare(each.name, RIVALS[each.name]),
            "at least",
            2,
        )
        for each in (FP32, INT8)
        for load in MANY
    ]
    targets.append(Target("Of 8 clients' texts, those that differ when sent alone", differing, "at most", 0, "{}"))
    return Report([table, verdicts(targets)])


def race_at(load: Workload, turns: Mapping[str, Turn], prompts: list[list[str]]) -> Race:
    warm_up, *rounds = prompts
    rounds = [(each, load.new_tokens) for each in rounds]
    return race(turns, (warm_up[: MANY[0].streams], WARM_UP_TOKENS), rounds, [F32.name, F16.name], RIVALS.values())


def differing_texts(client: Client | None, result: Race, prompts: list[str]) -> int | None:
    """In the first round."""
    if client is None:
        return None
    alone = [client.complete(prompt, MANY[0].new_tokens)[0] for prompt in prompts]
    return sum(text != beside for text, beside in zip(alone, result.replies[FP32.name][0].value, strict=True))
