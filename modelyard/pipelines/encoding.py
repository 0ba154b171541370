"""What the pipelines that run a text encoder share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from modelyard.graphs.graph import Array
from modelyard.models import TextEncoder
from modelyard.pipelines.base import Pipeline
from modelyard.preprocessors import TextPreprocessor, Tokenizer
from modelyard.preprocessors.base import steps_of


class Texts(NamedTuple):
    """One input's texts: as token ids before `forward`, and as hidden states after it."""

    rows: tuple[Array, ...]
    truncated: bool
    as_matrix: bool = False


class EncodingPipeline(Pipeline):
    """A subclass's `preprocess` returns `Texts`, and its `postprocess` receives them encoded."""

    batch_size = 64
    default_preprocessor = TextPreprocessor
    model_protocol = TextEncoder
    checks_lists_first = True

    def take_model(self) -> None:
        text: Any = steps_of(self.preprocessor)[-1]
        self.tokenizer: Tokenizer = text.tokenizer

    def collate(self, items: Sequence[Texts]) -> list[Texts]:
        """The model pads for itself, so a batch is just the list."""
        return list(items)

    def forward(self, inputs: list[Texts]) -> list[Texts]:
        states = iter(self.model([row for item in inputs for row in item.rows]))
        return [item._replace(rows=tuple(next(states) for _ in item.rows)) for item in inputs]
