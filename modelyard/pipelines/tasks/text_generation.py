"""text-generation: continue a text, or answer a conversation."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import Field

from modelyard.errors import ConfigError, InputError
from modelyard.generation import GenerationOptions
from modelyard.generation.options import DEFAULT_NEW_TOKENS
from modelyard.hub import open_repository
from modelyard.pipelines import tools
from modelyard.pipelines.checks import Check
from modelyard.pipelines.constraints import ConstrainedOptions
from modelyard.pipelines.conversations import Dialect
from modelyard.pipelines.generating import GENERATED_KEYS, GeneratingPipeline, Prompt
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.replies import Reply
from modelyard.pipelines.tools import MAX_TOOLS, Tool
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.preprocessor import is_conversation
from modelyard.registry import PIPELINES, known_keys, register_task
from modelyard.tasks import Inputs, Tasks


class TextGenerationOptions(ConstrainedOptions):
    return_full_text: bool = False
    truncation: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    system: str | None = None

    tools: tuple[Tool, ...] = Field((), max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    tool_format: str | None = None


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

    def take_model(self) -> None:
        super().take_model()
        text: Any = steps_of(self.preprocessor)[-1]
        self._text, self._dialect = text, Dialect(text)

    def preprocess(self, inputs: Any, options: TextGenerationOptions) -> Prompt:
        for step in steps_of(self.preprocessor)[:-1]:
            inputs = step(inputs)
        variables, offer = dict(options.chat_template_kwargs or {}), self._offer(options)
        is_chat = bool(is_conversation(inputs) or options.system is not None or offer)
        if isinstance(inputs, Mapping) and inputs.keys() == {"input_ids"}:
            if is_chat or variables:
                raise InputError("input_ids are the whole prompt, so they take no system, tools or chat template.")
            tokens = self._checked_ids(inputs["input_ids"])
            text = self.tokenizer.decode(tokens, keep=set(self.tokenizer.special_ids.values()))
        else:
            inputs = self._conversation(inputs, options, variables) if is_chat else inputs
            encoded = self._text(inputs, **({"chat_template_kwargs": variables} if variables else {}))
            tokens, text = encoded["input_ids"][0].tolist() or self._start_of_text(), encoded["text"]
        self._check_vocabulary(tokens)
        kept = self._fit(tokens, options)
        options.new_tokens_after(len(kept))  # refuses a prompt that fills max_length, before any work starts
        thinking = self._dialect.thinking(text) if is_chat else None
        reply = Reply(thinking, offer, kept) if thinking or offer else None
        echo, ends = text * options.return_full_text, self._end_of_turn(options) if is_chat else ()
        return Prompt(kept, len(kept) < len(tokens), echo=echo, reply=reply, ends=ends)

    def _end_of_turn(self, options: TextGenerationOptions) -> tuple[int, ...]:
        """A fine-tune's configs may keep its base's end token, while its turns end with the tokenizer's."""
        end, ends = self.tokenizer.id_of("eos_token"), options.eos_token_id
        if end is None or end in ends or end >= self.model.vocabulary_size:
            return ()
        is_the_models = ends == GenerationOptions(**self._model_defaults({})).eos_token_id  # the caller's own hold
        return (end,) if is_the_models else ()

    def _checked_ids(self, ids: Any) -> list[int]:
        size = self.model.vocabulary_size
        if not (isinstance(ids, list | tuple) and ids and all(type(id) is int and 0 <= id < size for id in ids)):
            raise InputError(f"Token ids should be a list of one or more integers, from 0 to {size - 1:,}.")
        return list(ids)

    def _check_options(self, options: Any) -> None:
        offer = self._offer(options) if isinstance(options, TextGenerationOptions) else None
        self._matcher(options, Reply(None, offer, ()))

    def _offer(self, options: TextGenerationOptions) -> tools.Offer | None:
        if not options.tools and options.tool_choice not in ("none", "auto"):
            raise ConfigError("tool_choice asks for a call, and there are no tools.")
        if not options.tools or options.tool_choice == "none":
            return None
        form = self._dialect.tool_format(options.tool_format)
        offer = tools.offer(options.tools, options.tool_choice, options.parallel_tool_calls, form)
        return offer._replace(amid_text=options.form is None)

    def _conversation(self, inputs: Any, options: TextGenerationOptions, variables: dict[str, Any]) -> list[Any]:
        """The messages as the template takes them. The tools are added to them, or to its `variables`."""
        messages = (
            list(inputs) if is_conversation(inputs) else [{"role": "user", "content": self._text.text_of(inputs)}]
        )
        if options.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": options.system})
        offered = options.tools if options.tool_choice != "none" else ()
        listed = [tool.model_dump(exclude={"function": {"strict"}}, exclude_none=True) for tool in offered]
        if "tools" in variables:  # the caller handles tools, as with transformers
            if listed:
                raise ConfigError("Give tools as an option or in chat_template_kwargs, not both.")
            return messages
        messages = tools.for_template(messages)
        if self._dialect.knows_tools:
            variables |= {"tools": listed} if listed else {}
            return messages
        called = any(isinstance(message, Mapping) and "tool_calls" in message for message in messages)
        return tools.as_text(messages, listed) if listed or called else messages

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
