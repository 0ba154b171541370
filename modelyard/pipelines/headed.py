"""What the pipelines share that read the logits of an encoder's head."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from modelyard.errors import InputError
from modelyard.graphs.graph import Array
from modelyard.models.protocols import Row
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.lengths import InputFitter, check_vocabulary
from modelyard.preprocessors import Encoding, TextPreprocessor
from modelyard.preprocessors.base import steps_of


class Reading(NamedTuple):
    """One input on its way: the rows that the model reads for it and, after `forward`, the logits of each."""

    encodings: list[Encoding]
    text: str = ""  # the one that a result's offsets point into
    logits: Sequence[Array] = ()

    @property
    def truncated(self) -> bool:
        return any(encoding.truncated for encoding in self.encodings)


class HeadedPipeline(Pipeline):
    """A subclass's `preprocess` returns a `Reading`. The rows of all inputs in a batch run together."""

    batch_size = 64
    default_preprocessor = TextPreprocessor

    cuts: ClassVar[bool] = False
    """Whether a long input is cut unless the caller forbids it."""

    def take_model(self) -> None:
        self._text = cast(TextPreprocessor, steps_of(self.preprocessor)[-1])
        self.tokenizer = self._text.tokenizer
        self.labels: list[str] = self.model.labels
        self._fit = InputFitter(self.model, self.tokenizer, cuts=self.cuts)

    def collate(self, items: Sequence[Reading]) -> list[Reading]:
        return list(items)

    def forward(self, inputs: list[Reading]) -> list[Reading]:
        outputs = iter(self.model.run_batch([self._row(each) for item in inputs for each in item.encodings]))
        return [item._replace(logits=[next(outputs)["logits"] for _ in item.encodings]) for item in inputs]

    def _row(self, encoding: Encoding) -> Row:
        check_vocabulary(encoding.ids, self.model.vocabulary_size)
        takes_types = "token_type_ids" in self.tokenizer.config.get("model_input_names", ["token_type_ids"])
        return encoding.row if takes_types else {"input_ids": encoding.ids}

    def _prepared(self, inputs: Any) -> Any:
        """The input after the user's own preprocessors, which come before the tokenizer."""
        for step in steps_of(self.preprocessor)[:-1]:
            inputs = step(inputs)
        return inputs

    def _text_of(self, inputs: Any) -> str:
        return self._text.text_of(self._prepared(inputs))


def fields_of(inputs: Any, *names: str) -> list[Any]:
    """The values of a mapping, or of a tuple in this order."""
    if isinstance(inputs, tuple | list) and len(inputs) == len(names):
        return list(inputs)
    if isinstance(inputs, Mapping) and inputs.keys() >= set(names):
        return [inputs[name] for name in names]
    found = f"has the keys {list(inputs)!s:.200}" if isinstance(inputs, Mapping) else f"is a {type(inputs).__name__}"
    found += f" of {len(inputs):,}" if isinstance(inputs, tuple | list) else ""
    raise InputError(
        f"An input has {len(names)} parts, as a tuple or as a mapping with {' and '.join(map(repr, names))}. "
        f"On a command line that is a JSON object. This one {found}."
    )


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the whitespace before a word to its first token."""
    rest = text[start:end].lstrip()
    return (end - len(rest), end) if rest else (start, end)


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"Expected text as {name}, not {type(value).__name__}.")
    return value
