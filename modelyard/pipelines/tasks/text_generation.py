"""text-generation: continue a text, or answer a conversation."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from modelyard.errors import InputError
from modelyard.generation import GenerationOptions
from modelyard.generation.options import DEFAULT_NEW_TOKENS
from modelyard.hub import open_repository
from modelyard.pipelines.checks import Check
from modelyard.pipelines.generating import GENERATED_KEYS, GeneratingPipeline, Prompt
from modelyard.pipelines.reference import Reference
from modelyard.preprocessors.base import steps_of
from modelyard.registry import PIPELINES, known_keys, register_task
from modelyard.tasks import Inputs, Tasks


class TextGenerationOptions(GenerationOptions):
    return_full_text: bool = False
    truncation: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


@register_task(
    Tasks.text_generation,
    default_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    input=Inputs.TEXT,
    result_keys=GENERATED_KEYS,
    routes=("chat", "completions"),
    priority=3,
    keywords=("chat", "conversation", "llm", "complet", "causal"),
)
class TextGenerationPipeline(GeneratingPipeline):
    Options = TextGenerationOptions

    def preprocess(self, inputs: Any, options: TextGenerationOptions) -> Prompt:
        template = {"chat_template_kwargs": options.chat_template_kwargs} if options.chat_template_kwargs else {}
        encoded = self.preprocessor(inputs, **template)
        tokens = encoded["input_ids"][0].tolist() or self._start_of_text()
        self._check_vocabulary(tokens)
        kept = self._fit(tokens, options)
        options.new_tokens_after(len(kept))  # refuses a prompt that fills max_length, before any work starts
        return Prompt(kept, truncated=len(kept) < len(tokens), echo=encoded["text"] * options.return_full_text)

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        if reference.tokenizer.chat_template:
            messages = [{"role": "user", "content": reference.texts[0]}]
            with reference.running():
                theirs = reference.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, return_dict=False
                )
            yield Check.equal(
                "chat template", lambda: steps_of(self.preprocessor)[-1](messages)["input_ids"][0].tolist(), theirs
            )
        yield from super().reference_checks(reference)

    def _model_defaults(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults = super()._model_defaults(options)
        if not self.tokenizer.end_ids:
            return defaults
        return {**defaults, "eos_token_id": GenerationOptions(**defaults).eos_token_id + self.tokenizer.end_ids}

    def _start_of_text(self) -> list[int]:
        for token in (self.model.generation_config.get("bos_token_id"), self.tokenizer.id_of("bos_token")):
            if token is not None:
                return [token]
        raise InputError("The prompt is empty, and this model has no start-of-text token to begin from.")

    def _fit(self, tokens: list[int], options: TextGenerationOptions) -> list[int]:
        """A prompt is cut at its start, so that the continuation follows what came last. BOS stays."""
        limit = self.model.max_positions
        if len(tokens) < limit or (len(tokens) == limit and not options.truncation):
            return tokens
        if not options.truncation:
            raise InputError(
                f"The prompt has {len(tokens):,} tokens, and the model takes {limit:,}. "
                "Shorten it, or pass truncation=True to keep its end."
            )
        bos = self.tokenizer.id_of("bos_token")
        start = self.tokenizer.frame[0] or ([] if bos is None else [bos])
        kept = len(start) if tokens[: len(start)] == start else 0  # a chat template decides for itself
        room = min(options.max_new_tokens or DEFAULT_NEW_TOKENS, limit // 2)
        return tokens[:kept] + tokens[kept + room - limit :]


@PIPELINES.register_module(Tasks.text_generation, module_name="gpt3-generation")
class GPT3GenerationPipeline(TextGenerationPipeline):
    """ModelScope's name for text generation with jieba."""

    @known_keys
    def __init__(self, model: Any = None, preprocessor: Any = None, device: str | None = None, **options: Any) -> None:
        if preprocessor is None and model is not None:
            repository = open_repository(model) if isinstance(model, str | os.PathLike) else model.repository
            if "vocab.txt" not in repository.files:  # the small checkpoints were trained without jieba
                preprocessor = "text-gen-jieba-tokenizer"
        super().__init__(model, preprocessor, device, **options)
