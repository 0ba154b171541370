"""What one request may ask for, and how many may be under way."""

from pydantic import PositiveFloat, PositiveInt

from modelyard.config import Record

MAX_NESTING = 32  # levels of JSON
MAX_OPTION_VALUES = 4096  # some options, such as bad_words_ids, cost the whole batch time at every step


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
    """Requests that are running or waiting."""

    client_seconds: PositiveFloat = 60
    """How long a client may take to send its body, and to make room for the next piece of the answer."""
