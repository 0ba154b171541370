"""The forms in which `modelyard run` writes a result, and their options."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from modelyard.cli.console import to_json
from modelyard.errors import ConfigError
from modelyard.subtitles import CueLimits, to_srt, to_vtt
from modelyard.tasks import OutputKeys


def _limit(flag: str, meaning: str, default: float) -> Any:
    return typer.Option(flag, metavar="N", help=f"In subtitles, {meaning}. Unset, {default:g}.")


LineWidth = Annotated[int | None, _limit("--max-line-width", "the columns of a line", CueLimits.max_line_width)]
Lines = Annotated[int | None, _limit("--max-lines", "the lines of a cue", CueLimits.max_lines)]
CueSeconds = Annotated[float | None, _limit("--max-cue-seconds", "how long a cue lasts", CueLimits.max_cue_seconds)]


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"

    @classmethod
    def of_suffix(cls, path: Path | None) -> "Format | None":
        return next((each for each in cls if path and each.suffix == path.suffix.lower()), None)

    @property
    def suffix(self) -> str:
        return ".txt" if self is Format.TEXT else f".{self}"

    @property
    def is_subtitles(self) -> bool:
        return self in _SUBTITLES

    def render(self, name: str, result: Mapping[str, Any], limits: Mapping[str, float]) -> str:
        """The content of a file that holds the result for the input `name`. `limits` are those of a cue."""
        if self.is_subtitles:
            return _SUBTITLES[self](result[OutputKeys.SEGMENTS], **limits)
        return f"{to_json({'input': name, **result}) if self is Format.JSON else result[OutputKeys.TEXT].strip()}\n"


_SUBTITLES = {Format.SRT: to_srt, Format.VTT: to_vtt}


def cue_limits(form: Format | None, **flags: float | None) -> dict[str, Any]:
    """Those that were given. They are checked here, so that a wrong one fails before the model loads."""
    limits: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if limits and not (form and form.is_subtitles):
        raise typer.BadParameter(f"--{next(iter(limits)).replace('_', '-')} needs --format srt or vtt.")
    try:
        CueLimits(**limits)
    except ConfigError as error:
        raise typer.BadParameter(f"--{str(error).replace('_', '-')}") from error
    return limits
