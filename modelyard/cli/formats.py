"""The forms in which `modelyard run` writes a result."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from modelyard.cli.console import to_json
from modelyard.subtitles import to_srt, to_vtt
from modelyard.tasks import OutputKeys


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"

    @property
    def suffix(self) -> str:
        return ".txt" if self is Format.TEXT else f".{self}"

    @property
    def is_subtitles(self) -> bool:
        return self in _SUBTITLES

    def render(self, name: str, result: Mapping[str, Any]) -> str:
        """The content of a file that holds the result for the input `name`."""
        if self.is_subtitles:
            return _SUBTITLES[self](result[OutputKeys.SEGMENTS])
        return f"{to_json({'input': name, **result}) if self is Format.JSON else result[OutputKeys.TEXT].strip()}\n"


_SUBTITLES = {Format.SRT: to_srt, Format.VTT: to_vtt}
