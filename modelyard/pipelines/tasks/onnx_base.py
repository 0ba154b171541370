"""onnx-base: any ONNX graph, from arrays by name to arrays by name."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json

from modelyard.errors import InputError, warn
from modelyard.models.onnx_file import OnnxModel
from modelyard.pipelines.base import Pipeline
from modelyard.registry import register_task
from modelyard.runtime.signature import Signature
from modelyard.tasks import Inputs, Tasks

Values = dict[str, Any]


@register_task(Tasks.onnx_base, input=Inputs.ARRAYS)
class OnnxPipeline(Pipeline):
    """Items share a run if they differ only along the first axis, and the graph leaves that axis free."""

    model_protocol = OnnxModel

    def take_model(self) -> None:
        signature = self.model.signature
        self._joined = {name for name, slot in signature.inputs.items() if slot.has_rows and slot.dtype is not None}
        self._obstacle = next((f"the output {slot}" for slot in signature.outputs.values() if not slot.has_rows), None)
        if not self._joined:
            self._obstacle = "every input"

    def preprocess(self, inputs: Any) -> Values:
        signature = self.model.signature
        if self.preprocessor is not None:
            inputs = self.preprocessor(inputs)
        if isinstance(inputs, str):  # as from the command line
            inputs = _from_json(inputs, signature)
        feeds: Values = signature.feeds(inputs)
        return feeds

    def collate(self, items: Sequence[Values]) -> list[Values]:
        return list(items)

    def forward(self, inputs: list[Values]) -> list[Values]:
        if len(inputs) == 1:
            return [self.model.run(inputs[0])]
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for place, item in enumerate(inputs):
            groups[self._layout(item)].append(place)
        outputs: dict[int, Values] = {}
        for places in groups.values():
            outputs.update(zip(places, self._run_together([inputs[place] for place in places]), strict=True))
        return [outputs[place] for place in range(len(inputs))]

    def _layout(self, item: Values) -> Hashable:
        """Equal for items that can be joined. Inputs without rows are shared, so their values must be equal."""
        tensors = all(isinstance(value, np.ndarray) for value in item.values())
        if (
            not tensors
            or len(lengths := {item[name].shape[:1] for name in self._joined & item.keys()}) > 1
            or () in lengths
        ):
            return object()
        return frozenset(
            (name, value.shape[1:]) if name in self._joined else (name, value.shape, value.tobytes())
            for name, value in item.items()
        )

    def _run_together(self, items: list[Values]) -> list[Values]:
        joined = self._joined & items[0].keys()
        if len(items) > 1 and joined and not self._obstacle:
            outputs = self.model.run(items[0] | {name: np.concatenate([i[name] for i in items]) for name in joined})
            ends = [0, *itertools.accumulate(len(item[min(joined)]) for item in items)]
            odd = [name for name, value in outputs.items() if not _has_length(value, ends[-1])]
            if not odd:  # copies, or one result that is kept would keep its whole batch in memory
                return [
                    {k: copy.copy(v[start:end]) for k, v in outputs.items()} for start, end in itertools.pairwise(ends)
                ]
            self._obstacle = f"the output {odd[0]}"
        if self._obstacle:
            warn(
                f"batch_size has no effect on {self.model.path.name}: {self._obstacle} lacks a first axis with a row "
                "for each item. The items run one at a time."
            )
        return [self.model.run(item) for item in items]


def _from_json(text: str, signature: Signature) -> Any:
    """Text stays text for a graph that takes some. For any other, it is the input written as JSON."""
    if any(slot.kind == "string" for slot in signature.inputs.values()):
        return text
    try:
        return from_json(text)
    except (ValueError, TypeError) as error:
        raise InputError(f"The graph takes no text, and this is not JSON: {error}.\nThe graph is {signature}") from None


def _has_length(value: Any, rows: int) -> bool:
    return len(value) == rows if isinstance(value, list) else np.shape(value)[:1] == (rows,)
