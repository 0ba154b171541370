"""The pipelines that a server has, by name. Every call to one goes through here, off the event loop."""

import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from contextlib import aclosing, closing, nullcontext
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from modelyard.config import field_names
from modelyard.config.loading import model_name
from modelyard.errors import ConfigError, suggest
from modelyard.generation.options import DEFAULT_NEW_TOKENS, GenerationOptions
from modelyard.models import Generator as GeneratingModel
from modelyard.pipelines import Pipeline
from modelyard.pipelines.crew import Crew
from modelyard.pipelines.generating import GeneratingPipeline
from modelyard.pipelines.waits import Wait
from modelyard.preprocessors import Tokenizer
from modelyard.registry.tasks import DECLARED, task_named
from modelyard.server.batcher import Batcher
from modelyard.server.bodies import strings
from modelyard.server.bounds import Limits
from modelyard.server.confinement import Confinement
from modelyard.server.errors import ApiError
from modelyard.server.metrics import EngineWatcher, Metrics
from modelyard.server.visits import VISIT, Queue

_METHOD_OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "min_p")

_Value = TypeVar("_Value")


class Served:
    def __init__(self, name: str, pipe: Pipeline, limits: Limits, metrics: Metrics) -> None:
        self.name, self.pipe, self.task = name, pipe, task_named(pipe.task)
        self.created = int(time.time())
        self.defaults: Mapping[str, Any] = pipe.config["pipeline"]
        self.confinement = Confinement(pipe)
        self.batcher: Batcher | None = None
        self._metrics = metrics
        self._crew = Crew(limits.call_threads, linger=0.05)
        if isinstance(model := pipe.model, GeneratingModel):
            self._watcher = EngineWatcher(model.engine, name, metrics)

    def takes(self, option: str) -> bool:
        return option in field_names(self.pipe.Options) or self.pipe._overrides("_sanitize_parameters")

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Of a pipeline that generates with the engine."""
        return self.pipe.tokenizer if isinstance(self.pipe, GeneratingPipeline) else None

    @property
    def samples(self) -> bool:
        """Whether it does so when a request does not say."""
        settings = self._generation_settings
        return GenerationOptions(**{key: settings.get(key) for key in _METHOD_OPTIONS}).samples

    @property
    def _generation_settings(self) -> Mapping[str, Any]:
        checkpoint = self.pipe.model.generation_defaults if isinstance(self.pipe.model, GeneratingModel) else {}
        return GenerationOptions.overlay(checkpoint, self.defaults)

    def default_length(self, limits: Limits, *, to_the_end: bool = False) -> Mapping[str, int]:
        """The options for a request that names no length. With `to_the_end`, 256 tokens is not the last resort."""
        settings = self._generation_settings
        stated = settings.get("max_new_tokens") or settings.get("max_length")
        usual = stated or (float("inf") if to_the_end else DEFAULT_NEW_TOKENS)
        return {"max_new_tokens": limits.new_tokens} if usual > limits.new_tokens else {}

    def longest_audio(self, limits: Limits) -> float:
        return min(limits.audio_seconds, self.defaults.get("max_duration") or limits.audio_seconds)

    def call(self, inputs: Any, options: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """A stream of one value: the plain result."""

        def work() -> Generator[Any]:
            self._screen(inputs, options)
            with closing(self.pipe._call_moves(inputs, options)) as moves:
                for move in moves:
                    for each in move if isinstance(move, list) else [move]:
                        self._count(each)
                    yield move

        return self._run(work())

    def stream(self, inputs: Any, options: Mapping[str, Any]) -> AsyncGenerator[Any]:
        def work(start: float) -> Generator[Any]:
            self._screen(inputs, options)
            chunk, first = None, True
            with closing(self.pipe._stream_moves(inputs, options)) as moves:
                for move in moves:
                    if not isinstance(move, Wait):
                        if first:
                            self._metrics.first_chunk.labels(self.name).observe(time.perf_counter() - start)
                        chunk, first = move, False
                    yield move
            self._count(chunk)

        return self._run(work(time.perf_counter()))

    async def run(self, function: Callable[[], _Value]) -> _Value:
        """For work on the pipeline that is more than one call."""
        return await only(self._run(each() for each in [function]))

    def count_tokens(self, kind: str, count: int) -> None:
        self._metrics.tokens.labels(self.name, kind).inc(count)
        VISIT.get().count(kind, count)

    def _run(self, work: Generator[_Value]) -> AsyncGenerator[_Value]:
        def confined(start: float) -> Generator[_Value]:
            self._metrics.waits.labels(self.name, "thread").observe(time.perf_counter() - start)
            visit = VISIT.get(None)  # a shared batch has none
            with visit.working() if visit else nullcontext(), self.confinement.running():
                yield from work

        return self._crew.run(confined(time.perf_counter()))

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

    def __init__(self, pipelines: Iterable[Pipeline] | Mapping[str, Pipeline], limits: Limits) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self.queue = Queue(limits.queue)
        self.metrics.queue.set_function(lambda: self.queue.taken)
        self.served: dict[str, Served] = {}
        named = pipelines.items() if isinstance(pipelines, Mapping) else ((_name_of(pipe), pipe) for pipe in pipelines)
        for name, pipe in named:
            if name in self.served:
                raise ConfigError(f"Two pipelines are called {name!r}. Give one a `name` in its config, or use --name.")
            self.served[name] = Served(name, pipe, limits, self.metrics)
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
        VISIT.get().model = name
        return served


def _name_of(pipe: Pipeline) -> str:
    config = pipe.config
    return str(config.get("name") or model_name(config.get("model", {})) or pipe.task or type(pipe).__name__)


async def _service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service_of)]
