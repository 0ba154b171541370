"""Runs modelyard's pipelines from `modelscope.pipeline(task, model=..., pipeline_name="modelyard")`."""

import contextlib
import os
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from modelyard.config import FolderConfig, field_names
from modelyard.errors import require
from modelyard.pipelines import build_pipeline
from modelyard.pipelines.saving import plain
from modelyard.preprocessors.text.preprocessor import is_conversation
from modelyard.registry import PIPELINES
from modelyard.tasks import OutputKeys, Tasks

__all__ = ["register"]

NAME = "modelyard"


def register() -> None:
    """Add a pipeline named "modelyard" to ModelScope's registry for each task, those of plugins included."""
    builder = _modelscope("pipelines.builder")
    for task in PIPELINES.modules:
        # A class for each task, since their registry writes the task on the class.
        cls = type("ModelyardPipeline", (Bridge, builder.Pipeline), {"task": task, "__module__": __name__})
        builder.PIPELINES.register_module(task, NAME, cls, force=True)


class Bridge:
    """A pipeline of ours, as `pipeline`, behind ModelScope's calls. Their constructor would load the model again."""

    task: ClassVar[str]

    def __init__(self, model: Any = None, device: str | None = None, **keywords: Any) -> None:
        if _names_this_bridge(model):
            names = PIPELINES.modules[self.task]
            keywords.setdefault("type", self.task if self.task in names else next(iter(names)))
        device = None if device == "gpu" else device  # ModelScope's default, with which it too falls back to the CPU
        self.pipeline = build_pipeline(self.task, _source(model), device=device, **plain(keywords))
        self.model, self.preprocessor = self.pipeline.model, self.pipeline.preprocessor
        self.device_name = self.pipeline.device
        chosen = self.pipeline.config["pipeline"]
        self._echoes = "return_full_text" in field_names(self.pipeline.Options) and "return_full_text" not in chosen

    def __call__(self, input: Any, **options: Any) -> Any:
        results = self.pipeline(input, **self._with_defaults(input, options))
        if isinstance(results, Generator):
            return self._each(results)
        return list(map(self._convert, results)) if _is_batch(input) else self._convert(results)

    def stream_generate(self, input: Any, batch_size: int | None = None, **options: Any) -> Any:
        """Results that grow. A list gives a list of streams, or with `batch_size` one stream of lists."""
        if not _is_batch(input):
            return self._each(self.pipeline.stream_generate(input, **self._with_defaults(input, options)))
        streams = [self.stream_generate(item, **options) for item in input]
        return streams if batch_size is None else _abreast(streams)

    def close(self) -> None:
        self.pipeline.close()

    def _with_defaults(self, input: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """ModelScope's text starts with the prompt. A conversation's prompt would be its rendered template."""
        chat = any(map(is_conversation, input if _is_batch(input) else [input]))
        return {"return_full_text": True, **options} if self._echoes and not chat else options

    def _each(self, results: Generator[Any]) -> Generator[Any]:
        with contextlib.closing(results):
            yield from map(self._convert, results)

    def _convert(self, result: Any) -> Any:
        """ModelScope's keys get its types and shapes. The keys that only modelyard has stay."""
        if not isinstance(result, Mapping):  # an error in an item's place
            return result
        result, vectors = dict(result), OutputKeys.TEXT_EMBEDDING
        match self.task:
            case Tasks.text_generation | Tasks.text2text_generation:
                tidy = _modelscope("utils.chinese_utils").remove_space_between_chinese_chars
                result[OutputKeys.TEXT] = tidy(result[OutputKeys.TEXT])
                result.pop(OutputKeys.DELTA, None)  # the deltas do not add up to the tidied text
            case Tasks.feature_extraction:
                result[vectors] = [result[vectors].tolist()]
            case Tasks.sentence_embedding:
                result = {OutputKeys.SCORES: [], **result, vectors: np.atleast_2d(result[vectors])}
        return result


def _modelscope(module: str) -> Any:
    return require(f"modelscope.{module}", extra="modelscope", purpose="The ModelScope bridge")


def _source(model: Any) -> Any:
    """A bare id that was given to ModelScope means a model on its hub."""
    is_id = isinstance(model, str) and model.count("/") == 1 and model[0].isalnum() and not os.path.exists(model)
    return f"modelscope://{model}" if is_id else model


def _names_this_bridge(model: Any) -> bool:
    """A folder's `pipeline.type` may be what led ModelScope here. It then means the task's usual pipeline."""
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(model)
    return is_folder and FolderConfig.read(Path(model)).pipeline.get("type") == NAME


def _is_batch(input: Any) -> bool:
    return isinstance(input, list) and not is_conversation(input)


def _abreast(streams: list[Generator[Any]]) -> Iterator[list[Any]]:
    """The latest chunk of every stream, for as long as any goes on."""
    latest: list[Any] = [None] * len(streams)
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.callback(stream.close)
        while fresh := {place: chunk for place, stream in enumerate(streams) if (chunk := next(stream, None))}:
            yield (latest := [fresh.get(place, chunk) for place, chunk in enumerate(latest)])
