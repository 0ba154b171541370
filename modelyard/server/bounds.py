"""Holds what a request asks of a pipeline to the server's limits, before any work starts."""

from collections.abc import Iterable, Mapping
from typing import Any

from modelyard.generation.options import DEFAULT_NEW_TOKENS, GenerationOptions
from modelyard.models import Generator
from modelyard.server.bodies import levels
from modelyard.server.errors import ApiError, over_limit
from modelyard.server.limits import MAX_OPTION_VALUES, Limits
from modelyard.server.served import Served

LENGTH_OPTIONS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")


def check_texts(texts: list[str], limits: Limits, param: str) -> None:
    if len(texts) > limits.texts:
        raise over_limit(f"'{param}' has {len(texts):,} texts", limits.texts, "texts", param)
    for text in texts:
        check_characters([text], limits, param)


def check_characters(parts: Iterable[str], limits: Limits, param: str) -> None:
    if (count := sum(map(len, parts))) > limits.characters:
        raise over_limit(f"'{param}' has a text of {count:,} characters", limits.characters, "characters", param)


def check_sequences(count: int, limits: Limits, param: str) -> None:
    if count > limits.sequences:
        raise over_limit(f"The request asks for {count:,} sequences", limits.sequences, "sequences", param)


def check_new_tokens(count: int, limits: Limits, param: str) -> None:
    if count > limits.new_tokens:
        raise over_limit(f"'{param}' asks for {count:,} tokens", limits.new_tokens, "new_tokens", param)


def check_size(options: Any, param: str) -> None:
    count = 0
    for level in levels(options):
        if (count := count + len(level)) > MAX_OPTION_VALUES:
            raise ApiError(f"'{param}' holds more than {MAX_OPTION_VALUES:,} values.", param, code="limit_exceeded")


def default_length(served: Served, limits: Limits, *, to_the_end: bool = False) -> Mapping[str, int]:
    """The options for a request that names no length. With `to_the_end`, 256 tokens is not the last resort."""
    model = served.pipe.model
    settings = GenerationOptions.overlay(
        model.generation_defaults if isinstance(model, Generator) else {}, served.defaults
    )
    stated = settings.get("max_new_tokens") or settings.get("max_length")
    usual = stated or (float("inf") if to_the_end else DEFAULT_NEW_TOKENS)
    return {"max_new_tokens": limits.new_tokens} if usual > limits.new_tokens else {}


def longest_audio(served: Served, limits: Limits) -> float:
    return min(limits.audio_seconds, served.defaults.get("max_duration") or limits.audio_seconds)
