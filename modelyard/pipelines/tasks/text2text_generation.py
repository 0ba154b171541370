"""text2text-generation: translate, summarise or answer with an encoder-decoder."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from modelyard.errors import ConfigError, suggest
from modelyard.generation import GenerationOptions
from modelyard.models import Seq2Seq
from modelyard.pipelines.constraints import ConstrainedOptions
from modelyard.pipelines.generating import GENERATED_KEYS, GeneratingPipeline, Prompt
from modelyard.pipelines.lengths import InputFitter, InputLengthOptions
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.preprocessor import tokenize
from modelyard.registry import PIPELINES, register_task
from modelyard.tasks import Inputs, Tasks


class Text2TextOptions(ConstrainedOptions, InputLengthOptions):
    sub_task: str | None = None
    """One of the checkpoint's `task_specific_params`, whose prefix and generation options then apply."""


@register_task(
    Tasks.text2text_generation,
    default_model="google/flan-t5-base",
    input=Inputs.TEXT,
    result_keys=GENERATED_KEYS,
    routes=("completions",),
    priority=3,
)
class Text2TextGenerationPipeline(GeneratingPipeline):
    Options = Text2TextOptions
    model_protocol = Seq2Seq
    starts_text = True

    default_sub_task: ClassVar[str | None] = None

    def take_model(self) -> None:
        super().take_model()
        self._fit = InputFitter(self.model, self.tokenizer)
        self._entry(self._defaults)

    def preprocess(self, inputs: Any, options: Text2TextOptions) -> Prompt:
        prefix = self._entry(vars(options)).get("prefix") or ""
        source, truncated = self._fit(tokenize(steps_of(self.preprocessor), inputs, prefix), options)
        return Prompt([self.model.start_token], truncated, source=source)

    def stream(self, inputs: Prompt, options: Text2TextOptions) -> Iterable[Mapping[str, Any]]:  # type: ignore[override]
        """Beams that the checkpoint chose give one chunk, since the best is known only at the end."""
        if 1 < options.num_beams == self._model_defaults(vars(options)).get("num_beams"):
            return self._whole(inputs, options)
        return super().stream(inputs, options)

    def _whole(self, prompt: Prompt, options: Text2TextOptions) -> Iterator[Mapping[str, Any]]:
        result = self.forward(prompt, options)
        yield {"delta": result["text"], **result}

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        chosen = self._entry(options)
        GenerationOptions.of_checkpoint(chosen, "task_specific_params")  # for its checks and its warning
        stated = {key: value for key, value in chosen.items() if key in GenerationOptions.model_fields}
        return Text2TextOptions.overlay(super()._model_defaults(options), stated)

    def _entry(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The prefix and the generation options that the checkpoint has for what these options ask."""
        return self._sub_task(options.get("sub_task"))

    def _sub_task(self, name: object) -> Mapping[str, Any]:
        """With no name, the config's own `prefix` applies, as a model fine-tuned for one task may set it."""
        config = self.model.checkpoint_config
        known: Mapping[str, Mapping[str, Any]] = config.get("task_specific_params") or {}
        name = self.default_sub_task if name is None and self.default_sub_task in known else name
        if name is None:
            return {"prefix": config.get("prefix")}
        if not isinstance(name, str) or name not in known:
            raise ConfigError(f"This checkpoint has no sub_task {name!r}. {suggest(name, known)}")
        return known[name]


class SubTaskPipeline(Text2TextGenerationPipeline):
    """The base of tasks that are one use of an encoder-decoder, with the defaults of transformers 4's pipelines."""

    model_task = Tasks.text2text_generation

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return Text2TextOptions.overlay({"num_beams": 4}, super()._model_defaults(options))

    def _sub_task(self, name: object) -> Mapping[str, Any]:
        return {"prefix": self.model.checkpoint_config.get("prefix"), **super()._sub_task(name)}


# ModelScope's folders name these as their pipeline.type, which then chooses the sub-task.
@PIPELINES.register_module(Tasks.text2text_generation, module_name="translation_en_to_de")
class GermanTranslation(Text2TextGenerationPipeline):
    default_sub_task = "translation_en_to_de"


@PIPELINES.register_module(Tasks.text2text_generation, module_name="translation_en_to_fr")
class FrenchTranslation(Text2TextGenerationPipeline):
    default_sub_task = "translation_en_to_fr"


@PIPELINES.register_module(Tasks.text2text_generation, module_name="translation_en_to_ro")
class RomanianTranslation(Text2TextGenerationPipeline):
    default_sub_task = "translation_en_to_ro"
