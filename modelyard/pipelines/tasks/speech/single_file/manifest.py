"""What a single file says of itself in its metadata, and which of the speech options it honours."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import PositiveInt, ValidationError

from modelyard.config import Record
from modelyard.errors import ConfigError, ModelError
from modelyard.models.choice import TASK_KEY
from modelyard.tasks import Tasks

FORMAT = "1"
FORMAT_KEY = "modelyard.format_version"
MANIFEST_KEY = "modelyard.speech"

# In a prompt, these stand for the language that is heard. With the second, the text begins with its token.
DETECT, DETECT_AND_TELL = -1, -2

_HONOURED = {"language", "translate", "timestamps", "max_duration", "num_beams", "repetition_penalty"}
_HONOURED |= {"track", "start", "end"}
_SWITCHED_OFF = (None, 0, (0,))  # what the graph does anyway: no prompt, threshold or ban, and a temperature of 0


class Manifest(Record):
    seconds: PositiveInt
    precision: str
    start: list[int]  # the prompt up to <|startoftranscript|>, with the `initial_prompt` of the export
    languages: dict[str, int]  # none, if it knows English alone
    tasks: dict[str, int]
    no_timestamps: int
    options: dict[str, Any]  # the defaults of the pipeline that was exported

    def prompt(self, language: str | None, *, translate: bool, unknown: int = DETECT) -> list[int]:
        task = "translate" if translate else "transcribe"
        middle = [self.languages[language] if language else unknown, self.tasks[task]] if self.languages else []
        return [*self.start, *middle, self.no_timestamps]

    def metadata(self) -> dict[str, str]:
        return {TASK_KEY: Tasks.auto_speech_recognition, FORMAT_KEY: FORMAT, MANIFEST_KEY: self.model_dump_json()}

    @classmethod
    def read(cls, metadata: Mapping[str, str], name: str) -> Self:
        if MANIFEST_KEY not in metadata:
            raise ModelError(
                f"{name} was not written by `modelyard export --single-file`, so {Tasks.auto_speech_recognition} "
                f"cannot run it. Name the source checkpoint instead, or run the file with the task {Tasks.onnx_base}."
            )
        if metadata.get(FORMAT_KEY) != FORMAT:
            raise ModelError(
                f"{name} has format version {metadata.get(FORMAT_KEY)}, and this modelyard reads version {FORMAT}. "
                "Upgrade modelyard, or export the model again."
            )
        try:
            return cls.model_validate_json(metadata[MANIFEST_KEY])
        except ValidationError as error:
            raise ModelError(f"The metadata {MANIFEST_KEY!r} of {name} is damaged. Export the model again.") from error


def check_honoured(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that have an effect. Any that the graph would pass over is refused."""
    if given.get("timestamps") == "word":
        raise ConfigError("A single file has no word timestamps. Use timestamps=True, or the ordinary pipeline.")
    for name, value in given.items():
        if name not in _HONOURED and value not in _SWITCHED_OFF[: 1 if name.endswith("threshold") else None]:
            advice = "Set it when you export" if name == "initial_prompt" else "Leave it out"
            raise ConfigError(f"A single file cannot honour {name!r}. {advice}, or use the ordinary pipeline.")
    return {name: value for name, value in given.items() if name in _HONOURED}
