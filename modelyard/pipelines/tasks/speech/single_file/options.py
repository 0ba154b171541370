"""Which of the speech options a single file honours."""

from collections.abc import Mapping
from typing import Any

from modelyard.errors import ConfigError
from modelyard.pipelines.tasks.speech.single_file.manifest import Manifest
from modelyard.preprocessors.audio.languages import LANGUAGES

_HONOURED = {"language", "translate", "timestamps", "max_duration", "num_beams", "repetition_penalty"}
_SWITCHED_OFF = (None, 0, (0,))  # what the graph does anyway: no prompt, threshold or ban, and a temperature of 0


def check_honoured(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that have an effect. Any that the graph would pass over is refused."""
    if given.get("timestamps") == "word":
        raise ConfigError("A single file has no word timestamps. Use timestamps=True, or the ordinary pipeline.")
    for name, value in given.items():
        if name not in _HONOURED and value not in _SWITCHED_OFF[: 1 if name.endswith("threshold") else None]:
            advice = "Set it when you export" if name == "initial_prompt" else "Leave it out"
            raise ConfigError(f"A single file cannot honour {name!r}. {advice}, or use the ordinary pipeline.")
    return {name: value for name, value in given.items() if name in _HONOURED}


def check_language(manifest: Manifest, language: str | None, *, translate: bool) -> None:
    if not manifest.languages and (translate or language not in (None, "en")):
        raise ConfigError("This model knows English alone, so it takes no other language, and cannot translate.")
    if manifest.languages and language and language not in manifest.languages:
        raise ConfigError(f"This model has no token for {LANGUAGES[language].title()}.")
