"""The places where the pipeline of a file run can be: in this process, or on Ray."""

import logging
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any, Protocol

from modelyard import Pipeline, build_pipeline
from modelyard.config import check


class Runner(Protocol):
    config: dict[str, Any]

    def outcomes(self, inputs: Iterable[Any], count: int, *, alone: bool) -> Generator[Any]:
        """The result or error of each input, in order. There are about `count`. With `alone`, none shares a batch."""


class _Local:
    def __init__(self, pipe: Pipeline) -> None:
        self._pipe = pipe
        self.config = pipe.config

    def outcomes(self, inputs: Iterable[Any], count: int, *, alone: bool) -> Generator[Any]:
        for batch in ([value] for value in inputs) if alone else [inputs]:
            yield from self._pipe(iter(batch), on_error="return")


@contextmanager
def in_this_process(keywords: Mapping[str, Any]) -> Iterator[Runner]:
    with build_pipeline(**keywords) as pipe:
        yield _Local(pipe)


@contextmanager
def on_ray(keywords: Mapping[str, Any], address: str, resources: Mapping[str, Any]) -> Iterator[Runner]:
    from modelyard.integrations.ray.cluster import Request, connect
    from modelyard.integrations.ray.pool import Pool
    from modelyard.integrations.ray.worker import Recipe

    request, recipe = check(Request, resources, origin="--ray"), Recipe.of(**keywords)
    with redirect_stdout(sys.stderr), connect(address, logging_level=logging.ERROR):  # Ray prints what workers print
        yield Pool(recipe, request)
