"""A transcript's segments as SRT or WebVTT."""

import html
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Segments = Iterable[Mapping[str, Any]]


def to_srt(segments: Segments) -> str:
    # SRT has no way to escape anything, and an arrow is what marks a line as a cue's times.
    cues = enumerate(_cues(segments, ","), 1)
    return "".join(f"{number}\n{times}\n{text.replace('-->', '→')}\n\n" for number, (times, text) in cues)


def to_vtt(segments: Segments) -> str:
    cues = _cues(segments, ".")
    return "WEBVTT\n\n" + "".join(f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in cues)


def _cues(segments: Segments, decimal_mark: str) -> Iterator[tuple[str, str]]:
    for segment in segments:
        if text := " ".join(segment["text"].split()):  # a blank line would end the cue
            yield f"{_clock(segment['start'], decimal_mark)} --> {_clock(segment['end'], decimal_mark)}", text


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
