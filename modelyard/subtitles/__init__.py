"""A transcript's segments as subtitles: `layout` makes cues that fit a screen, and `breaks` says where text may part.

The keywords of these functions are the fields of `CueLimits`.
"""

import html
from collections.abc import Iterable, Mapping
from typing import Any

from modelyard.subtitles.layout import Cue, CueLimits, lay_out

__all__ = ["Cue", "CueLimits", "to_cues", "to_srt", "to_vtt"]

Segments = Iterable[Mapping[str, Any]]

# SRT cannot escape anything. Players take <i> and {\an8} for styles, \N for a new line and --> for a cue's times.
_WIDE_FORMS = str.maketrans({character: chr(ord(character) + 0xFEE0) for character in "<{}\\"})


def to_cues(segments: Segments, **limits: Any) -> list[Cue]:
    """Cues of plain text, in order. They break best if the segments have `words`, as with `timestamps="word"`."""
    return lay_out(segments, CueLimits(**limits))


def to_srt(segments: Segments, **limits: Any) -> str:
    cues = lay_out(segments, CueLimits(**limits), lambda text: text.replace("-->", "→").translate(_WIDE_FORMS))
    return "".join(f"{number}\n{_times(cue, ',')}\n{cue.text}\n\n" for number, cue in enumerate(cues, 1))


def to_vtt(segments: Segments, **limits: Any) -> str:
    cues = to_cues(segments, **limits)
    return "WEBVTT\n\n" + "".join(f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in cues)


def _times(cue: Cue, decimal_mark: str) -> str:
    return f"{_clock(cue.start, decimal_mark)} --> {_clock(cue.end, decimal_mark)}"


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
