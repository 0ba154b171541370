"""The options that choose what to hear of a recording: a track, and a range of time."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from modelyard.config import Options
from modelyard.errors import InputError
from modelyard.preprocessors.audio.log_mel import RATE, Samples

_CLOCK_TIME = re.compile(r"(?:(\d{1,6}):(?=\d+:))?(\d{1,6}):([0-5]\d(?:[.,]\d+)?)")
_LATEST = 10**9  # seconds


def _seconds(time: Any) -> Any:
    if not (isinstance(time, str) and ":" in time):
        return time
    if not (parts := _CLOCK_TIME.fullmatch(time.strip())):
        raise ValueError("a time is a number of seconds, or looks like 1:30 or 1:02:03.5")
    return int(parts[1] or 0) * 3600 + int(parts[2]) * 60 + float(parts[3].replace(",", "."))


def _number_if_digits(track: Any) -> Any:
    return int(track) if isinstance(track, str) and track.isdecimal() else track


Time = Annotated[float, Field(ge=0, le=_LATEST), BeforeValidator(_seconds, json_schema_input_type=float | str)]
Track = Annotated[
    NonNegativeInt | Annotated[str, Field(min_length=1, max_length=200)], BeforeValidator(_number_if_digits)
]
"""An audio track's number, its language tag or its title."""


class Excerpt(Options):
    """Times are on the recording's own clock, both here and in a result."""

    track: Track | None = None
    start: Time = 0
    end: Time | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"end ({self.end:g} s) must come after start ({self.start:g} s)")
        return self

    @property
    def is_whole(self) -> bool:
        return self.track is None and not self.start and self.end is None

    @property
    def offset(self) -> int:
        """The start, in samples."""
        return round(self.start * RATE)

    def ending(self, duration: float) -> float:
        return duration if self.end is None else min(duration, self.end)

    def check_start(self, duration: float, name: str) -> None:
        if self.start and self.start >= duration:
            raise InputError(f"{name} has no audio from {self.start:g} s on.")

    def of(self, blocks: Iterable[Samples], name: str) -> Iterator[Samples]:
        """Its part of blocks that begin at time 0."""
        position, stop = 0, None if self.end is None else round(self.end * RATE)
        for block in blocks:
            part = block[max(self.offset - position, 0) : None if stop is None else max(stop - position, 0)]
            position += len(block)
            if len(part):
                yield part
        self.check_start(position / RATE, name)
