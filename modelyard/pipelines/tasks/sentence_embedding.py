"""sentence-embedding: one vector for each text, as sentence-transformers makes it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
from pydantic import PositiveInt, model_validator

from modelyard.errors import ConfigError, InputError, suggest
from modelyard.graphs.graph import Array
from modelyard.models.sentence_head import SentenceHead, normalize
from modelyard.pipelines.checks import Check
from modelyard.pipelines.encoding import EncodingPipeline, Texts
from modelyard.pipelines.lengths import InputFitter, InputLengthOptions
from modelyard.pipelines.reference import Reference
from modelyard.preprocessors.base import steps_of
from modelyard.preprocessors.text.preprocessor import tokenize
from modelyard.registry import register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

_SOURCES, _COMPARED = "source_sentence", "sentences_to_compare"


class Embedding(TypedDict):
    text_embedding: Array  # a vector; for ModelScope's dict, a row for each sentence
    scores: NotRequired[list[float]]
    truncated: bool


class SentenceEmbeddingOptions(InputLengthOptions):
    """These carry the names that `SentenceTransformer.encode` gives them."""

    prompt: str | None = None
    prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    normalize_embeddings: bool = False

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if self.prompt is not None and self.prompt_name is not None:
            raise ValueError("give prompt or prompt_name, not both")
        return self

    @classmethod
    def overlay(cls, lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
        rivals = {"prompt", "prompt_name"}
        return {**{k: v for k, v in lower.items() if not (k in rivals and upper.keys() & rivals)}, **upper}


@register_task(
    Tasks.sentence_embedding,
    default_model="sentence-transformers/all-MiniLM-L6-v2",
    input=Inputs.TEXT,
    result_keys=(OutputKeys.TEXT_EMBEDDING,),
    routes=("embeddings",),
    priority=2,
    recognises=lambda config, files: "modules.json" in files and "1_Pooling/config.json" in files,
    keywords=("embed", "similarity", "vector", "retriev"),
)
class SentenceEmbeddingPipeline(EncodingPipeline):
    Options = SentenceEmbeddingOptions

    def take_model(self) -> None:
        super().take_model()
        self._head = head = SentenceHead(Path(self.model.model_dir), self.model.checkpoint_config)
        self._fit = InputFitter(self.model, self.tokenizer, limit=head.settings.max_seq_length, cuts=head.configured)
        self._named_prompt(self._defaults.get("prompt_name"))

    def preprocess(self, inputs: Any, options: SentenceEmbeddingOptions) -> Texts:
        as_matrix = isinstance(inputs, Mapping) and not inputs.keys().isdisjoint((_SOURCES, _COMPARED))
        prompt = self._prompt(options)
        fitted = [
            self._fit(self._tokenize(text, prompt), options) for text in (_sentences(inputs) if as_matrix else [inputs])
        ]
        return Texts(tuple(np.array(tokens) for tokens, _ in fitted), any(cut for _, cut in fitted), as_matrix)

    def postprocess(self, outputs: Texts, options: SentenceEmbeddingOptions) -> Embedding:
        prompt_tokens = self._length_of(self._prompt(options))
        size = options.truncate_dim or self._head.settings.truncate_dim
        vectors = [self._head(states, prompt_tokens)[:size] for states in outputs.rows]
        if options.normalize_embeddings:
            vectors = list(map(normalize, vectors))
        if not outputs.as_matrix:
            return {"text_embedding": vectors[0], "truncated": outputs.truncated}
        scores = [float(vectors[0] @ vector) for vector in vectors[1:]]
        return {"text_embedding": np.stack(vectors), "scores": scores, "truncated": outputs.truncated}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        def ours() -> list[Array]:
            results = self(list(reference.texts), truncation=True, max_input_tokens=None, on_error="raise")
            return [result["text_embedding"] for result in results]

        if len(steps_of(self.preprocessor)) == 1:
            shared = SentenceEmbeddingOptions.model_fields.keys() - InputLengthOptions.model_fields.keys()
            options = {key: value for key, value in self._defaults.items() if key in shared}
            yield reference.compare("sentence vectors", ours, reference.sentence_vectors(reference.texts, **options))

    def _tokenize(self, text: Any, prompt: str) -> list[int]:
        return tokenize(steps_of(self.preprocessor), text, prompt, lower=self._head.settings.do_lower_case)

    def _length_of(self, prompt: str) -> int:
        """In tokens, with the special ones that come before it."""
        if not prompt:
            return 0
        tokens = tokenize(steps_of(self.preprocessor)[-1:], prompt, lower=self._head.settings.do_lower_case)
        return len(tokens) - len(self.tokenizer.frame[1])

    def _prompt(self, options: SentenceEmbeddingOptions) -> str:
        if options.prompt is not None:
            return options.prompt
        return self._named_prompt(options.prompt_name or self._head.settings.default_prompt_name)

    def _named_prompt(self, name: str | None) -> str:
        prompts = self._head.settings.prompts
        if name is not None and name not in prompts:
            raise ConfigError(f"This model has no prompt named {name!r}. {suggest(name, prompts)}")
        return "" if name is None else prompts[name] or ""


def _sentences(inputs: Mapping[str, Any]) -> list[Any]:
    """ModelScope's input: the sources, and then the sentences to compare with the first of them."""
    if unknown := [key for key in inputs if key not in (_SOURCES, _COMPARED)]:
        raise InputError(f"Unknown key {unknown[0]!r}. {suggest(unknown[0], (_SOURCES, _COMPARED))}")
    sources, compared = (_listed(inputs.get(key)) for key in (_SOURCES, _COMPARED))
    if not sources:
        raise InputError(f"{_SOURCES} needs at least one sentence.")
    return sources + compared


def _listed(group: Any) -> list[Any]:
    if isinstance(group, Iterable) and not isinstance(group, str | bytes | Mapping):
        return list(group)
    return [] if group is None else [group]
