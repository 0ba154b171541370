"""What the pipelines share that read the logits of an encoder's head."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from modelyard.errors import InputError, suggest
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

    def set_up(self) -> None:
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
    if not isinstance(inputs, Mapping):
        raise InputError(f"Expected a mapping with {' and '.join(map(repr, names))}, not {type(inputs).__name__}.")
    if missing := [name for name in names if name not in inputs]:
        raise InputError(f"The input has no {missing[0]!r}. {suggest(missing[0], map(str, inputs))}")
    return [inputs[name] for name in names]


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"Expected text as {name}, not {type(value).__name__}.")
    return value
