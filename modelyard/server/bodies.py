"""JSON in and out: parsed within limits, checked against records of parameters, and written back."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Annotated, Any, ClassVar

import pydantic_core
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, model_validator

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
            raise fault(name, reason)
        return {key: value for key, value in given.items() if key in known}


def fault(parameter: str, reason: str | None = None) -> pydantic_core.PydanticCustomError:
    """For a record's validator to raise about one of its parameters. With no `reason`, that one is missing."""
    context = {"reason": reason or "is missing.", "parameter": parameter}
    return pydantic_core.PydanticCustomError("unsupported_parameter" if reason else "absent", "{reason}", context)


def by_type(otherwise: str) -> Discriminator:
    """Chooses a union's member by its `type`. Tags are written `<type>`, which keeps them out of an error's `param`."""

    def tag(value: Any) -> str:
        kind = value.get("type", "message") if isinstance(value, dict) else getattr(value, "type", "text")
        return f"<{kind}>"

    return Discriminator(tag, custom_error_type="unsupported_type", custom_error_message=otherwise)


def only_type(kind: str) -> BeforeValidator:
    """Refuses another type by its name, rather than by the first of its keys that is unknown."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and value.get("type", kind) != kind:
            raise fault("type", f"is {str(value['type'])[:_NAME_CHARACTERS]!r}, and only {kind!r} is supported.")
        return value

    return BeforeValidator(check)


def text_parts(*kinds: str) -> Callable[[Any], Any]:
    """A validator of a message's content: a text, or parts of these types."""

    def as_parts(content: Any) -> Any:
        parts = content if isinstance(content, list) else []
        if any(isinstance(part, dict) and part.get("type") not in kinds for part in parts):
            raise ValueError(f"only parts of the type {' or '.join(map(repr, kinds))} are supported")
        return [{"type": kinds[0], "text": content}] if isinstance(content, str) else content

    return as_parts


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
