"""What completions and chat completions share: their parameters, and running a request's choices."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from modelyard.server import bounds
from modelyard.server.bodies import Neutral, Parameters
from modelyard.server.bounds import Limits
from modelyard.server.errors import ApiError, naming
from modelyard.server.events import merged
from modelyard.server.served import Served

FinishReason = Literal["stop", "length"]
Result = Mapping[str, Any]

_SEEDS = 2**64
_PASSED_ON = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}

_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_StopList = Annotated[list[_Stop], Field(max_length=256)]
_Stops = Annotated[
    _StopList,
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=_Stop | _StopList),
]


class StreamOptions(Parameters):
    neutral = {"include_obfuscation": (False,)}

    include_usage: bool | None = None


class Generation(Parameters):
    neutral: ClassVar[Neutral] = {"frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},)}

    model: str
    max_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2, description="Unset, the pipeline decides. 0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    n: PositiveInt | None = None
    seed: int | None = Field(None, ge=-_SEEDS // 2, lt=_SEEDS)
    stop: _Stops | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="A label. It changes nothing, and is not kept.")

    # Beyond OpenAI's, under the names that vLLM gives them.
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_tokens: int | None = Field(None, ge=0)

    def options(self, limits: Limits, length: str = "max_tokens") -> dict[str, Any]:
        """The pipeline's options. `length` is the parameter that bounds the new tokens."""
        if self.stream_options and not self.stream:
            raise ApiError("'stream_options' needs 'stream' to be true.", "stream_options")
        options = self.model_dump(include=_PASSED_ON, exclude_none=True)
        for param, option in ((length, "max_new_tokens"), ("min_tokens", "min_new_tokens")):
            if (count := getattr(self, param)) is not None:
                bounds.check_new_tokens(count, limits, param)
                options[option] = count
        return options | ({"stop": self.stop} if self.stop else {})


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Answer(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage
    truncated: bool = Field(description="Whether the pipeline's config had a prompt cut. OpenAI has no such key.")


class Choices:
    """The `n` continuations of each input. Each is a request of its own to the engine, so each can stream."""

    def __init__(
        self, served: Served, request: Generation, inputs: Sequence[Any], options: Mapping[str, Any], param: str
    ) -> None:
        self._served = served
        self._request = request
        self._param = param
        self._each = request.n or 1
        seeds = [{} if request.seed is None else {"seed": (request.seed + i) % _SEEDS} for i in range(self._each)]
        self._calls = [(item, {**options, **seed}) for item in inputs for seed in seeds]
        self._results: dict[int, Result] = {}

    def heading(self, prefix: str) -> dict[str, Any]:
        return {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._served.name}

    @property
    def usage(self) -> Usage:
        usages = {index: result["usage"] for index, result in self._results.items()}
        read = sum(usage["prompt_tokens"] for index, usage in usages.items() if index % self._each == 0)
        written = sum(usage["completion_tokens"] for usage in usages.values())
        return Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)

    async def collect(self, content: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """The answer's fields. `content` gives those of a choice that hold its text."""
        with naming(self._param):
            async with aclosing(merged([self._served.call(*call) for call in self._calls])) as results:
                self._results = {index: result async for index, result in results}
        choices = [
            {"index": index, "finish_reason": result["finish_reason"], **content(result["text"])}
            for index, result in sorted(self._results.items())
        ]
        truncated = any(result.get("truncated") for result in self._results.values())
        return {"choices": choices, "usage": self.usage, "truncated": truncated}

    async def events(
        self, heading: Mapping[str, Any], piece: Callable[[int, str, FinishReason | None], list[dict[str, Any]]]
    ) -> AsyncGenerator[dict[str, Any]]:
        """`piece` takes a choice's index, its new text and its end, and returns the `choices` entry of each event."""
        with_usage = bool(self._request.stream_options and self._request.stream_options.include_usage)
        heading = {**heading, "usage": None} if with_usage else heading
        with naming(self._param):
            async with aclosing(merged([self._served.stream(*call) for call in self._calls])) as chunks:
                async for index, chunk in chunks:
                    self._results[index] = chunk
                    cut = {"truncated": True} if chunk.get("truncated") else {}
                    # A plugin with no stream of its own gives its whole result at once.
                    for choice in piece(index, chunk.get("delta", chunk["text"]), chunk.get("finish_reason")):
                        yield {**heading, "choices": [{"index": index, "logprobs": None, **choice}], **cut}
        if with_usage:
            yield {**heading, "choices": [], "usage": self.usage}
