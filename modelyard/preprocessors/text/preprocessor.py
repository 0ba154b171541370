"""Text, or a conversation, to token ids."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import NDArray

from modelyard.errors import ConfigError, InputError
from modelyard.hub import Repository
from modelyard.preprocessors.base import Preprocessor
from modelyard.preprocessors.text.chat import ChatTemplate
from modelyard.preprocessors.text.tokenizer import Tokenizer
from modelyard.preprocessors.text.tokenizer_files import tokenizer_files
from modelyard.registry import PREPROCESSORS, known_keys


class Tokenized(TypedDict):
    input_ids: NDArray[np.int64]  # [1, tokens]
    text: str


def is_conversation(data: object) -> bool:
    """A list of messages. A record that merely has a `role`, such as an employee's, is not one."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    return isinstance(first, Mapping) and "role" in first and not first.keys().isdisjoint(("content", "tool_calls"))


@PREPROCESSORS.register_module("nlp", module_name="text-gen-tokenizer")  # ModelScope's name
class TextPreprocessor(Preprocessor):
    """Tokenises with the checkpoint's tokenizer. An input may also be a mapping whose `first_sequence` key has it."""

    tokenizer_class: ClassVar[type[Tokenizer]] = Tokenizer

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str] | None = None, first_sequence: str = "text") -> None:
        if model_dir is None:
            raise ConfigError(f"{type(self).__name__} needs a model, whose tokenizer it reads.")
        super().__init__(model_dir)
        self.first_sequence = first_sequence
        self.tokenizer = self.tokenizer_class(Path(model_dir))
        self._chat = ChatTemplate(Path(model_dir), self.tokenizer)

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        return tokenizer_files(repository)

    def __call__(self, data: Any, *, chat_template_kwargs: Mapping[str, Any] | None = None) -> Tokenized:
        if is_conversation(data):
            text, ids = self._chat.encode(data, chat_template_kwargs or {})
        elif chat_template_kwargs:
            raise InputError("chat_template_kwargs apply to a conversation, and this input is not a list of messages.")
        else:
            text = self.text_of(data)
            ids = self.encode(text)
        return {"input_ids": np.array([ids], np.int64), "text": text}

    @property
    def chat_templates(self) -> dict[str, str]:
        """Their text, by name: `default`, and perhaps `tool_use`."""
        return self._chat.sources

    def text_of(self, data: Any) -> str:
        text = data.get(self.first_sequence) if isinstance(data, Mapping) else data
        if isinstance(text, str):
            return text
        if isinstance(data, Mapping):
            hint = (
                " A conversation is a list of messages, each with a 'role' and a 'content'." if "role" in data else ""
            )
            raise InputError(f"A mapping needs text under the key {self.first_sequence!r}.{hint}")
        raise InputError(f"Expected text, not {type(data).__name__}.")

    def encode(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text)
        doubled = self.tokenizer.frame == (ids[:1], []) and ids[:1] == ids[1:2]
        return ids[1:] if doubled else ids  # text that was rendered from a template brings its own BOS


def tokenize(steps: Sequence[Any], data: Any, prefix: str = "", *, lower: bool = False) -> list[int]:
    """Run an input through a chain that ends in a `TextPreprocessor`, with `prefix` put before the text at the end."""
    for step in steps[:-1]:
        data = step(data)
    text = prefix + steps[-1].text_of(data)
    ids: list[int] = steps[-1](steps[-1].tokenizer.lower(text) if lower else text)["input_ids"][0].tolist()
    return ids
