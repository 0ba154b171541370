"""Runs the choices of a request that generates text, whole or as a stream."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from typing import Any

from pydantic import BaseModel, Field

from modelyard.errors import ConfigError
from modelyard.server.errors import ApiError, naming
from modelyard.server.events import merged
from modelyard.server.generation import Sampling
from modelyard.server.served import Served

Result = Mapping[str, Any]

TRUNCATED = "Whether the prompt was cut. OpenAI has no such key."


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Answer(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage
    truncated: bool = Field(description=TRUNCATED)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Choices:
    """The `n` continuations of each input. Each is a request of its own to the engine, so each can stream.

    `param` is the parameter that the inputs came from. `culprits` gives the one at fault when the pipeline refuses an
    option, by how its message starts. `revise` sees each result and each chunk first, with its choice's index.
    """

    def __init__(
        self,
        served: Served,
        request: Sampling,
        inputs: Sequence[Any],
        options: Mapping[str, Any],
        param: str,
        culprits: Mapping[str, str] | None = None,
        revise: Callable[[int, Result], Result] = lambda index, result: result,
    ) -> None:
        self.served = served
        self._request = request
        self._param = param
        self._culprits = {"logit_bias": "logit_bias", **(culprits or {})}
        self._revise = revise
        self._calls = [(item, {**options, **seed}) for item in inputs for seed in request.seeds()]
        self._results: dict[int, Result] = {}

    def heading(self, prefix: str) -> dict[str, Any]:
        return {"id": new_id(prefix), "created": int(time.time()), "model": self.served.name}

    @property
    def usage(self) -> Usage:
        usages = {index: result["usage"] for index, result in self._results.items()}
        read = sum(usage["prompt_tokens"] for index, usage in usages.items() if index % self._request.choices == 0)
        written = sum(usage["completion_tokens"] for usage in usages.values())
        return Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)

    async def chunks(self, *, whole: bool) -> AsyncGenerator[tuple[int, Result]]:
        """Each with its choice's index. With `whole`, a choice's only chunk is its result."""
        run = self.served.call if whole else self.served.stream
        with naming(self._param), self._blaming():
            async with aclosing(merged([run(*call) for call in self._calls])) as chunks:
                async for index, chunk in chunks:
                    self._results[index] = self._revise(index, chunk)
                    yield index, self._results[index]

    async def results(self) -> list[Result]:
        async with aclosing(self.chunks(whole=True)) as chunks:
            found = {index: result async for index, result in chunks}
        return [found[index] for index in sorted(found)]

    @property
    def totals(self) -> dict[str, Any]:
        """The fields of an `Answer` that are known at the end."""
        return {"usage": self.usage, "truncated": any(result.get("truncated") for result in self._results.values())}

    async def events(
        self, heading: Mapping[str, Any], piece: Callable[[int, Result], list[dict[str, Any]]], *, whole: bool = False
    ) -> AsyncGenerator[dict[str, Any]]:
        """`piece` takes a choice's index and its chunk, and returns the `choices` entry of each event."""
        with_usage = bool(self._request.stream_options and self._request.stream_options.include_usage)
        heading = {**heading, "usage": None} if with_usage else heading
        async with aclosing(self.chunks(whole=whole)) as chunks:
            async for index, chunk in chunks:
                cut = {"truncated": True} if chunk.get("truncated") else {}
                for choice in piece(index, chunk):
                    yield {**heading, "choices": [{"index": index, "logprobs": None, **choice}], **cut}
        if with_usage:
            yield {**heading, "choices": [], "usage": self.usage}

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            params = (param for start, param in self._culprits.items() if str(error).startswith(start))
            raise ApiError(str(error), next(params, None)) from error
