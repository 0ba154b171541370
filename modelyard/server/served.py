"""The pipelines that a server has, by name. Every call to one goes through here, and runs in a thread."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping
from contextlib import aclosing, closing
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from modelyard.config import field_names
from modelyard.errors import ConfigError, suggest
from modelyard.generation.options import DEFAULT_NEW_TOKENS, GenerationOptions
from modelyard.models import Generator as GeneratingModel
from modelyard.pipelines import Pipeline
from modelyard.registry.tasks import DECLARED, task_named
from modelyard.runtime.cancellation import in_thread
from modelyard.server.bodies import strings
from modelyard.server.bounds import Limits
from modelyard.server.confinement import Confinement
from modelyard.server.errors import ApiError

BATCH_ITEMS = 64

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)

_Value = TypeVar("_Value")


class Batcher:
    """Batches concurrent requests. What arrives during one batch makes up the next, so a lone request never waits."""

    def __init__(self, run: Callable[[list[Any]], Awaitable[list[Any]]]) -> None:
        self._run = run
        self._waiting: deque[tuple[list[Any], asyncio.Future[list[Any]]]] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def __call__(self, items: list[Any]) -> list[Any]:
        """Each item's result. A long list queues again for each part, so that it holds nobody up."""
        results: list[Any] = []
        for start in range(0, len(items), BATCH_ITEMS):
            share = asyncio.get_running_loop().create_future()
            self._waiting.append((items[start : start + BATCH_ITEMS], share))
            if self._runner is None or self._runner.done():
                self._runner = asyncio.create_task(self._drain())
            results += await share
        return results

    async def _drain(self) -> None:
        while self._waiting:
            batch: list[Any] = []
            shares = []
            while self._waiting and len(batch) < BATCH_ITEMS:
                items, share = self._waiting.popleft()
                if not share.cancelled():
                    shares.append((share, slice(len(batch), len(batch) + len(items))))
                    batch += items
            try:
                results = await self._run(batch) if batch else []
            except Exception as error:
                results = [error] * len(batch)
            for share, place in shares:
                if not share.cancelled():
                    share.set_result(results[place])


class Metrics:
    """What /metrics reports. Labels come from the server's own routes and models, never from a request."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("modelyard_requests", "Requests that have ended.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "modelyard_request_seconds", "From a request's start to its end.", ["route"], buckets=_SECONDS, registry=own
        )
        self.queue = Gauge("modelyard_queue", "Requests that are running or waiting.", registry=own)
        self.slots = Gauge("modelyard_slots", "Requests in the running batch.", ["model"], registry=own)
        self.tokens = Counter("modelyard_tokens", "Tokens of finished requests.", ["model", "kind"], registry=own)
        self.first_chunk = Histogram(
            "modelyard_first_chunk_seconds", "Until a stream's first chunk.", ["model"], buckets=_SECONDS, registry=own
        )
        self.batches = Histogram(
            "modelyard_embedding_batch_size", "Texts embedded together.", ["model"], buckets=_SIZES, registry=own
        )


class Served:
    def __init__(self, pipe: Pipeline, metrics: Metrics) -> None:
        config = pipe.config
        self.pipe, self.task = pipe, task_named(pipe.task)
        self.name = str(config.get("name") or config.get("model", {}).get("source") or pipe.task or type(pipe).__name__)
        self.created = int(time.time())
        self.defaults: Mapping[str, Any] = config["pipeline"]
        self.calls: set[object] = set()  # one for each thread that is at work
        self.confinement = Confinement(pipe)
        self.batcher: Batcher | None = None
        self._metrics = metrics
        if isinstance(model := pipe.model, GeneratingModel):
            metrics.slots.labels(self.name).set_function(lambda: model.engine.active)

    def takes(self, option: str) -> bool:
        return option in field_names(self.pipe.Options) or self.pipe._overrides("_sanitize_parameters")

    def default_length(self, limits: Limits, *, to_the_end: bool = False) -> Mapping[str, int]:
        """The options for a request that names no length. With `to_the_end`, 256 tokens is not the last resort."""
        checkpoint = self.pipe.model.generation_defaults if isinstance(self.pipe.model, GeneratingModel) else {}
        settings = GenerationOptions.overlay(checkpoint, self.defaults)
        stated = settings.get("max_new_tokens") or settings.get("max_length")
        usual = stated or (float("inf") if to_the_end else DEFAULT_NEW_TOKENS)
        return {"max_new_tokens": limits.new_tokens} if usual > limits.new_tokens else {}

    def longest_audio(self, limits: Limits) -> float:
        return min(limits.audio_seconds, self.defaults.get("max_duration") or limits.audio_seconds)

    def call(self, inputs: Any, options: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """A stream of one value: the plain result."""

        def work() -> Generator[Any]:
            self._screen(inputs, options)
            result = self.pipe(inputs, **options)
            for each in result if isinstance(result, list) else [result]:
                self._count(each)
            yield result

        return self._in_thread(work)

    def stream(self, inputs: Any, options: Mapping[str, Any]) -> AsyncGenerator[Any]:
        def work() -> Generator[Any]:
            self._screen(inputs, options)
            start, chunk = time.perf_counter(), None
            with closing(self.pipe.stream_generate(inputs, **options)) as chunks:
                for number, chunk in enumerate(chunks):
                    if not number:
                        self._metrics.first_chunk.labels(self.name).observe(time.perf_counter() - start)
                    yield chunk
            self._count(chunk)

        return self._in_thread(work)

    async def run(self, function: Callable[[], _Value]) -> _Value:
        """For work on the pipeline that is more than one call."""
        return await only(self._in_thread(lambda: (each() for each in [function])))

    def count_tokens(self, kind: str, count: int) -> None:
        self._metrics.tokens.labels(self.name, kind).inc(count)

    def _in_thread(self, work: Callable[[], Generator[_Value]]) -> AsyncGenerator[_Value]:
        def confined() -> Generator[_Value]:
            self.calls.add(call := object())
            try:
                with self.confinement.running():
                    yield from work()
            finally:
                self.calls.remove(call)

        return in_thread(confined)

    def _screen(self, inputs: Any, options: Mapping[str, Any]) -> None:
        if self.confinement.applies:
            self.confinement.screen(strings(inputs), strings(list(options.values())))

    def _count(self, result: Any) -> None:
        match result:
            case {"usage": {"prompt_tokens": int(read), "completion_tokens": int(written)}}:
                self.count_tokens("prompt", read)
                self.count_tokens("completion", written)


async def only(stream: AsyncGenerator[_Value]) -> _Value:
    async with aclosing(stream):
        [value] = [each async for each in stream]
    return value


class Service:
    """What the routes share."""

    def __init__(self, pipelines: Iterable[Pipeline], limits: Limits) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self.served: dict[str, Served] = {}
        for pipe in pipelines:
            served = Served(pipe, self.metrics)
            if self.served.setdefault(served.name, served) is not served:
                raise ConfigError(f"Two pipelines are called {served.name!r}. Give one a `name` in its config.")
        if not self.served:
            raise ConfigError("There is no pipeline to serve.")

    def find(self, name: str, route: str | None = None) -> Served:
        """The pipeline of that name, whose task must declare `route`, if that is given."""
        served = self.served.get(name)
        if served is None:
            message = f"This server has no model {name[:200]!r}. {suggest(name[:200], self.served)}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        if route and route not in served.task.routes:
            tasks = sorted({str(task.name) for task in DECLARED.values() if route in task.routes})
            raise ApiError(f"{name!r} is for {served.pipe.task}, and this route needs {' or '.join(tasks)}.", "model")
        return served


async def _service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service_of)]
