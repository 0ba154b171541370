"""text-classification: labels and scores for a text, or for a pair."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import PositiveInt

from modelyard.graphs.graph import Array
from modelyard.models import SequenceClassifier
from modelyard.pipelines.checks import Check
from modelyard.pipelines.headed import HeadedPipeline, Reading, as_text, fields_of
from modelyard.pipelines.lengths import InputLengthOptions
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.scoring import Function, best_first, scores_of, usual_function
from modelyard.registry import has_head, register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

FIELDS = ("text", "text_pair")
_SECOND_TEXTS = ("text_pair", "textpair", "text2", "pair", "hypothesis")  # the others are refused, not passed over


class TextClassificationOptions(InputLengthOptions):
    top_k: PositiveInt | None = None
    function_to_apply: Function | None = None


@register_task(
    Tasks.text_classification,
    aliases=("sentiment-analysis", "nli"),
    default_model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    input=Inputs.TEXT,
    fields=FIELDS,
    alias_models={"nli": "cross-encoder/nli-deberta-v3-xsmall"},
    result_keys=(OutputKeys.LABELS, OutputKeys.SCORES),
    recognises=has_head("ForSequenceClassification"),
    keywords=("sentiment", "sequence-class", "emotion", "entailment", "sentence-similarity"),
)
class TextClassificationPipeline(HeadedPipeline):
    Options = TextClassificationOptions
    model_protocol = SequenceClassifier

    def preprocess(self, inputs: Any, options: TextClassificationOptions) -> Reading:
        inputs = self._prepared(inputs)
        second = isinstance(inputs, Mapping) and any(inputs.get(key) is not None for key in _SECOND_TEXTS)
        if isinstance(inputs, tuple | list) or second:
            texts = [as_text(text, "each half of a pair") for text in fields_of(inputs, *FIELDS)]
        else:
            texts = [self._text.text_of(inputs)]
        return Reading([self._fit.encoding(*map(self.tokenizer.split, texts), options=options)])

    def postprocess(self, outputs: Reading, options: TextClassificationOptions) -> dict[str, Any]:
        function = options.function_to_apply or usual_function(self.model.checkpoint_config, len(self.labels))
        labelled = best_first(self.labels, scores_of(outputs.logits[0], function), options.top_k)
        return {**labelled, "truncated": outputs.truncated}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        inputs = [*reference.texts, {"text": reference.texts[0], "text_pair": reference.texts[-1]}]
        limit, function = self._fit.limit(None), self._defaults.get("function_to_apply")
        options = {"top_k": None, "truncation": True, "function_to_apply": function}
        auto_class = "AutoModelForSequenceClassification"
        theirs = [
            reference.pipeline("text-classification", auto_class, [each], max_length=limit, **options)[0]
            for each in inputs
        ]
        by_label = [{each["label"]: each["score"] for each in result} for result in theirs]

        def ours() -> list[Array]:
            results = self(inputs, max_input_tokens=limit, on_error="raise", **options)
            return [np.array(result["scores"])[np.argsort(result["labels"])] for result in results]

        yield reference.compare("label scores", ours, [np.array([each[k] for k in sorted(each)]) for each in by_label])
