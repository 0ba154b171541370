"""text2text-generation: translate, summarise or answer with an encoder-decoder."""

from collections.abc import Mapping
from typing import Any

from modelyard.errors import ConfigError, suggest
from modelyard.generation import GenerationOptions
from modelyard.pipelines.generating import GeneratingPipeline, Prompt
from modelyard.pipelines.lengths import InputFitter, InputLengthOptions
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text import tokenize
from modelyard.registry import PIPELINES
from modelyard.tasks import Tasks


class Text2TextOptions(GenerationOptions, InputLengthOptions):
    sub_task: str | None = None
    """One of the checkpoint's `task_specific_params`, whose prefix and length limits then apply."""


@PIPELINES.register_module(Tasks.text2text_generation, module_name=Tasks.text2text_generation)
class Text2TextGenerationPipeline(GeneratingPipeline):
    Options = Text2TextOptions

    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        super().__init__(model, preprocessor, device, **options)
        if not hasattr(self.model, "start_token"):
            raise ConfigError(f"{self.task} needs an encoder-decoder, not {type(self.model).__name__}.")
        self._fit = InputFitter(self.model, self.tokenizer)
        self._sub_task(options.get("sub_task"))

    def preprocess(self, inputs: Any, options: Text2TextOptions) -> Prompt:
        prefix = self._sub_task(options.sub_task).get("prefix") or ""
        source, truncated = self._fit(tokenize(steps_of(self.preprocessor), inputs, prefix), options)
        return Prompt([self.model.start_token], truncated, source=source)

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        chosen = self._sub_task(options.get("sub_task"))
        limits = {key: chosen[key] for key in ("min_length", "max_length") if key in chosen}
        return Text2TextOptions.overlay(super()._model_defaults(options), limits)

    def _sub_task(self, name: object) -> Mapping[str, Any]:
        """With no name, the config's own `prefix` applies, as a model fine-tuned for one task may set it."""
        config = self.model.checkpoint_config
        known: Mapping[str, Mapping[str, Any]] = config.get("task_specific_params") or {}
        if name is None:
            return {"prefix": config.get("prefix")}
        if not isinstance(name, str) or name not in known:
            raise ConfigError(f"This checkpoint has no sub_task {name!r}. {suggest(name, known)}")
        return known[name]
