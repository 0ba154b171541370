"""text-ranking: how well each text answers a query, as sentence-transformers' CrossEncoder scores it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
from pydantic import PositiveInt

from modelyard.errors import ModelError, require
from modelyard.files import read_settings
from modelyard.models import SequenceClassifier
from modelyard.pipelines.checks import Check
from modelyard.pipelines.headed import HeadedPipeline, Reading, as_text, fields_of
from modelyard.pipelines.lengths import InputFitter, InputLengthOptions
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.scoring import Function, scores_of
from modelyard.registry import has_head, register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

FIELDS = ("source_sentence", "sentences_to_compare")
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_FUNCTIONS: dict[str, Function] = {"Identity": "none", "Sigmoid": "sigmoid"}


class Ranked(TypedDict):
    scores: list[float]
    truncated: bool


class TextRankingOptions(InputLengthOptions):
    function_to_apply: Literal["sigmoid", "none"] | None = None
    max_text_tokens: PositiveInt | None = None


def _has_one_score(config: Mapping[str, Any], files: Collection[str]) -> bool:
    count = len(config.get("id2label") or ()) or config.get("num_labels")
    return has_head("ForSequenceClassification")(config, files) and count == 1


@register_task(
    Tasks.text_ranking,
    default_model="cross-encoder/ms-marco-MiniLM-L6-v2",
    input=Inputs.TEXT,
    fields=FIELDS,
    result_keys=(OutputKeys.SCORES,),
    routes=("rerank",),
    priority=1,
    recognises=_has_one_score,
    keywords=("rank", "cross-encoder"),
)
class TextRankingPipeline(HeadedPipeline):
    Options = TextRankingOptions
    model_protocol = SequenceClassifier
    batch_size = 8

    def take_model(self) -> None:
        super().take_model()
        folder, config = Path(self.model.model_dir), self.model.checkpoint_config
        if len(self.labels) != 1:
            raise ModelError(f"{folder} has {len(self.labels)} labels, and a ranker has one. Use text-classification.")
        settings = {k: v for name in _SETTINGS for k, v in read_settings(folder / name, optional=True).items()}
        stated = (
            settings.get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )
        function = _FUNCTIONS.get(str(stated).rpartition(".")[2])
        if function is None or settings.get("default_prompt_name"):
            raise ModelError(f"{folder} asks for {'a prompt' if function else stated}, which modelyard does not apply.")
        self._function = function
        self._fit = InputFitter(self.model, self.tokenizer, limit=settings.get("max_seq_length"), cuts=True)

    def preprocess(self, inputs: Any, options: TextRankingOptions) -> Reading:
        query, texts = fields_of(self._prepared(inputs), *FIELDS)
        if isinstance(query, list | np.ndarray) and len(query) == 1:  # as ModelScope has it
            query = query[0]
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            texts = [texts]
        first = self.tokenizer.split(as_text(query, "source_sentence"))
        seconds = (self.tokenizer.split(as_text(text, "each of sentences_to_compare")) for text in texts)
        encodings = []
        for second in seconds:
            encoding = self._fit.encoding(first, kept := second[: options.max_text_tokens], options=options)
            encodings.append(replace(encoding, truncated=True) if len(kept) < len(second) else encoding)
        return Reading(encodings)

    def postprocess(self, outputs: Reading, options: TextRankingOptions) -> Ranked:
        scores = scores_of(np.ravel(outputs.logits), options.function_to_apply or self._function)
        return {"scores": scores.tolist(), "truncated": outputs.truncated}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        library = require("sentence_transformers", extra="torch", purpose="Verifying a ranker")
        query, texts = reference.texts[0], list(reference.texts)
        with reference.running():
            model = library.CrossEncoder(reference.folder, device="cpu", model_kwargs={"dtype": "float32"})
            theirs = model.predict([(query, text) for text in texts], show_progress_bar=False)
        usual = {**TextRankingOptions().model_dump(), "on_error": "raise"}
        yield reference.compare("ranking scores", lambda: [np.array(self((query, texts), **usual)["scores"])], [theirs])
