"""Audio in any form, to 16 kHz mono samples that are decoded as they are needed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from modelyard.config import check
from modelyard.errors import ConfigError, InputError, ModelError
from modelyard.files import read_settings
from modelyard.hub import Repository
from modelyard.preprocessors.audio.excerpts import Excerpt
from modelyard.preprocessors.audio.log_mel import RATE, LogMel
from modelyard.preprocessors.audio.signals import Recording, from_array, from_blocks
from modelyard.preprocessors.base import Preprocessor
from modelyard.preprocessors.text.tokenizer import Tokenizer
from modelyard.preprocessors.text.tokenizer_files import tokenizer_files
from modelyard.registry import known_keys

SETTINGS_NAME = "preprocessor_config.json"
PROCESSOR_NAME = "processor_config.json"  # where transformers 5 saves the same settings

_AUDIO, _BLOCK = "Audio is a path, bytes, a binary file,", "A block of live audio is"


class AudioPreprocessor(Preprocessor):
    """Opens an input as a `Recording`. It also holds the checkpoint's `log_mel` and `tokenizer`."""

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str] | None = None) -> None:
        if model_dir is None:
            raise ConfigError(f"{type(self).__name__} needs a model, whose settings it reads.")
        super().__init__(model_dir)
        folder = Path(model_dir)
        self.tokenizer = Tokenizer(folder)
        settings = {
            "feature_size": read_settings(folder / "config.json").get("num_mel_bins", 80),
            **feature_settings(folder),
        }
        self.log_mel = check(LogMel, settings, origin=f"{folder / SETTINGS_NAME} is not supported", error=ModelError)

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        return [*tokenizer_files(repository), SETTINGS_NAME, PROCESSOR_NAME]

    def __call__(self, data: Any, excerpt: Excerpt | None = None) -> Recording:
        return open_audio(data, excerpt)


def feature_settings(folder: Path) -> dict[str, Any]:
    processor = read_settings(folder / PROCESSOR_NAME, optional=True)
    return {**read_settings(folder / SETTINGS_NAME, optional=True), **processor.get("feature_extractor", {})}


def open_audio(data: Any, excerpt: Excerpt | None = None) -> Recording:
    excerpt = excerpt or Excerpt()
    if isinstance(data, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(data, "read"):
        from modelyard.preprocessors.audio.decoding import from_file

        return from_file(data, excerpt)
    if isinstance(data, Iterator):
        return from_blocks((_with_rate(block, _BLOCK) for block in data), excerpt)
    return from_array(*_with_rate(data, _AUDIO), excerpt)


def _with_rate(data: Any, expected: str) -> tuple[Any, Any]:
    if isinstance(data, Mapping):
        if not data.keys() >= {"array", "sampling_rate"}:
            raise InputError(f"Audio as a mapping needs the keys 'array' and 'sampling_rate', not {list(data)}.")
        return data["array"], data["sampling_rate"]
    if hasattr(data, "__array__") and getattr(data, "ndim", None) != 0:
        return data, RATE
    advice = " Raw samples become an array with numpy.frombuffer(block, 'int16')." * isinstance(data, bytes | bytearray)
    raise InputError(
        f"{expected} an array of 16 kHz samples, or a mapping with 'array' and 'sampling_rate'; "
        f"not {type(data).__name__}.{advice}"
    )
