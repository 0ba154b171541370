"""What one request may ask for and how many may be under way, and the checks that come before any work starts."""

from collections.abc import Iterable
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from modelyard.config import Record
from modelyard.server.bodies import levels
from modelyard.server.errors import ApiError, over_limit

MAX_OPTION_VALUES = 4096  # some options, such as bad_words_ids, cost the whole batch time at every step

LENGTH_OPTIONS = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")


class Limits(Record):
    json_bytes: PositiveInt = 4 * 2**20
    upload_bytes: PositiveInt = 25 * 2**20
    characters: PositiveInt = 400_000
    """Of one text, or of one conversation."""

    texts: PositiveInt = 2048
    """In one request: inputs to embed, messages, or the strings within a pipeline's input."""

    sequences: PositiveInt = 32
    """In one request: its inputs, times the choices or beams of each."""

    new_tokens: PositiveInt = 4096
    audio_seconds: PositiveFloat = 1800
    queue: PositiveInt = 128
    """Requests that are running or waiting. One that generates has a place for each of its sequences."""

    call_threads: PositiveInt = 16
    """For each model: the calls whose hooks run at once. A call that waits for the engine needs none."""

    client_seconds: PositiveFloat = 60
    """How long a client may take to send its headers, or its body, or to make room for more of the answer."""


def check_texts(texts: list[str], limits: Limits, param: str) -> None:
    check_count(len(texts), limits, param)
    for text in texts:
        check_characters([text], limits, param)


def check_count(count: int, limits: Limits, param: str) -> None:
    if count > limits.texts:
        raise over_limit(f"'{param}' has {count:,} texts", limits.texts, "texts", param)


def check_characters(parts: Iterable[str], limits: Limits, param: str) -> None:
    if (count := sum(map(len, parts))) > limits.characters:
        raise over_limit(f"'{param}' has a text of {count:,} characters", limits.characters, "characters", param)


def check_ids(prompts: list[list[int]], limits: Limits, param: str) -> None:
    """Before they are decoded. Each stands for about a character at least."""
    if (count := max(map(len, prompts))) > limits.characters:
        raise over_limit(f"'{param}' has a list of {count:,} ids", limits.characters, "characters", param)


def check_repeats(texts: list[str], times: int, limits: Limits, param: str) -> None:
    """An option's text, such as a prompt, may be read again with each input. It counts as if it were sent so often."""
    if (longest := max(map(len, texts), default=0)) * times > limits.json_bytes:
        what = f"'{param}' has {longest:,} characters for each of {times:,} texts, which makes {longest * times:,}"
        raise over_limit(what, limits.json_bytes, "json_bytes", param)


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
