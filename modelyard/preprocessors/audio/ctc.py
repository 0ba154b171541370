"""What a CTC checkpoint needs beside its weights: the scaling of its samples, and the text of its labels."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, NonNegativeInt

from modelyard.config import Record, check
from modelyard.errors import ConfigError, ModelError, warn
from modelyard.files import read_settings
from modelyard.hub import Repository
from modelyard.preprocessors.audio.excerpts import Excerpt
from modelyard.preprocessors.audio.log_mel import Samples
from modelyard.preprocessors.audio.preprocessor import PROCESSOR_NAME, SETTINGS_NAME, feature_settings, open_audio
from modelyard.preprocessors.audio.signals import Recording
from modelyard.preprocessors.base import Preprocessor
from modelyard.registry import known_keys

_VOCABULARY, _ADDED, _LANGUAGE_MODEL = "vocab.json", "added_tokens.json", "alphabet.json"
_TOKENIZER_FILES = ("special_tokens_map.json", "tokenizer_config.json")

Token = Annotated[str, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)]


class Scaling(Record, extra="ignore"):
    do_normalize: bool = True
    feature_size: Literal[1] = 1
    sampling_rate: Literal[16_000] = 16_000

    def __call__(self, samples: Samples) -> Samples:
        return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) if self.do_normalize else samples


class Alphabet(Record, extra="ignore"):
    """The keys of the tokenizer's files. `pad_token` is CTC's blank."""

    vocabulary: dict[str, NonNegativeInt]
    added_tokens_decoder: dict[int, Token] = {}
    tokenizer_class: Literal["Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer"] = "Wav2Vec2CTCTokenizer"
    pad_token: Token = "<pad>"
    unk_token: Token = "<unk>"
    word_delimiter_token: Token | None = "|"
    replace_word_delimiter_char: Literal[" "] = " "
    do_lower_case: bool = False

    def spellings(self, count: int) -> list[str]:
        """The text of each of a model's labels: nothing for the blank, and a space between words."""
        tokens = self.added_tokens_decoder | {label: token for token, label in self.vocabulary.items()}
        special = {self.pad_token: "", self.word_delimiter_token: " "}
        found = [tokens.get(label, self.unk_token) for label in range(count)]
        if self.pad_token not in found:
            raise ModelError(f"The model has no label for {self.pad_token!r}, which its tokenizer takes for the blank.")
        return [special.get(token, token) for token in found]


class CtcPreprocessor(Preprocessor):
    """Opens an input as a `Recording`. It also holds the checkpoint's `scaling` and `alphabet`."""

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str] | None = None) -> None:
        if model_dir is None:
            raise ConfigError(f"{type(self).__name__} needs a model, whose settings it reads.")
        super().__init__(model_dir)
        folder = Path(model_dir)

        def read(name: str) -> dict[str, Any]:
            return read_settings(folder / name, optional=name != _VOCABULARY)

        settings = feature_settings(folder)
        self.scaling = check(Scaling, settings, origin=f"{folder / SETTINGS_NAME} is not supported", error=ModelError)
        settings = {key: value for name in _TOKENIZER_FILES for key, value in read(name).items()}
        settings["vocabulary"] = read(_ADDED) | read(_VOCABULARY)
        self.alphabet = check(
            Alphabet, settings, origin=f"The tokenizer in {folder} is not supported", error=ModelError
        )
        if (folder / _LANGUAGE_MODEL).exists():
            warn(f"{folder} comes with a language model, which modelyard does not use. Decoding is greedy.")

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        return [_VOCABULARY, _ADDED, _LANGUAGE_MODEL, *_TOKENIZER_FILES, SETTINGS_NAME, PROCESSOR_NAME]

    def __call__(self, data: Any, excerpt: Excerpt | None = None) -> Recording:
        return open_audio(data, excerpt)
