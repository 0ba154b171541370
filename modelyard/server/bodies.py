"""JSON in and out: parsed within limits, checked against records of parameters, and written back."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Annotated, Any, ClassVar

import pydantic_core
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from modelyard.errors import suggest
from modelyard.server.errors import ApiError, ErrorBody

MAX_NESTING = 32  # levels of JSON
_QUICK_BYTES = 65_536  # a larger body is checked in a thread
_NAME_CHARACTERS = 64

Neutral = Mapping[str, tuple[Any, ...]]


class Parameters(BaseModel):
    """A request, or a part of one. A parameter that it does not declare is refused by name."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    neutral: ClassVar[Neutral] = {}
    """OpenAI's parameters that cannot be honoured, each with the values at which it asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_honoured(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key in known or (key in cls.neutral and value in (None, *cls.neutral[key])):
                continue
            name = key[:_NAME_CHARACTERS]
            if key not in cls.neutral:
                reason = f"is not a parameter here. {suggest(name, known)}"
            else:
                allowed = "".join(f", or set it to {json.dumps(each)}" for each in cls.neutral[key][:1])
                reason = f"is not supported by this server. Leave it out{allowed}."
            context = {"reason": reason, "parameter": name}
            raise pydantic_core.PydanticCustomError("unsupported_parameter", "{reason}", context)
        return {key: value for key, value in given.items() if key in known}


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError("token ids are not supported, since they depend on the tokenizer. Send text")
    return [value] if isinstance(value, str) else value


Texts = Annotated[
    list[str],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_as_texts, json_schema_input_type=str | Annotated[list[str], Field(min_length=1)]),
]
"""One text, or a list of them."""


def new_router(tag: str, prefix: str = "/v1") -> APIRouter:
    failure = {"model": ErrorBody, "description": "An error, in OpenAI's shape"}
    return APIRouter(prefix=prefix, tags=[tag], route_class=_Route, responses={"4XX": failure, 500: failure})


def parse(body: bytes) -> Any:
    try:
        value = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from error
    for depth, _ in enumerate(levels(value)):
        if depth > MAX_NESTING:
            raise ApiError(f"The body nests deeper than {MAX_NESTING} levels.", code="limit_exceeded")
    return value


def levels(value: Any) -> Iterator[list[Any]]:
    """The value, then the values directly within it, and so on down."""
    level = [value]
    while level:
        yield level
        above, level = level, []
        for each in above:
            if isinstance(each, dict):
                level += each.values()
            elif isinstance(each, list):
                level += each


def strings(value: Any) -> list[str]:
    return [each for level in levels(value) for each in level if isinstance(each, str)]


def to_json(value: Any) -> bytes:
    """Arrays become lists, bytes become base64, and NaN and infinities become null."""
    return pydantic_core.to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=lambda array: array.tolist())


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


class _Request(Request):
    async def json(self) -> Any:
        body = await self.body()
        return parse(body) if len(body) < _QUICK_BYTES else await asyncio.to_thread(parse, body)


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_within_limits(request: Request) -> Response:
            return await handle(_Request(request.scope, request.receive))

        return handle_within_limits
