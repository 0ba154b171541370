"""zero-shot-classification: labels that the caller names, each judged as a hypothesis about the text."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from modelyard.errors import ConfigError, ModelError, warn
from modelyard.graphs.graph import Array
from modelyard.models import SequenceClassifier
from modelyard.pipelines.checks import Check
from modelyard.pipelines.headed import HeadedPipeline, Reading
from modelyard.pipelines.lengths import InputLengthOptions
from modelyard.pipelines.reference import Reference
from modelyard.pipelines.scoring import best_first, scores_of
from modelyard.registry import register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks

MAX_LABELS = 1000


class ZeroShotOptions(InputLengthOptions):
    candidate_labels: tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...] = Field(
        (), max_length=MAX_LABELS
    )
    hypothesis_template: str = Field("This example is {}.", max_length=1000)
    multi_label: bool = False

    @field_validator("candidate_labels", mode="before")
    @classmethod
    def _listed(cls, labels: Any) -> Any:
        return [label.strip() for label in labels.split(",") if label.strip()] if isinstance(labels, str) else labels

    @field_validator("hypothesis_template")
    @classmethod
    def _has_a_place(cls, template: str) -> str:
        if template.count("{}") != 1:
            raise ValueError("should have {} once, where the label goes")
        return template


@register_task(
    Tasks.zero_shot_classification,
    default_model="MoritzLaurer/deberta-v3-base-zeroshot-v2.0",
    input=Inputs.TEXT,
    result_keys=(OutputKeys.LABELS, OutputKeys.SCORES),
    keywords=("zero-shot", "zeroshot"),
)
class ZeroShotPipeline(HeadedPipeline):
    Options = ZeroShotOptions
    model_protocol = SequenceClassifier
    batch_size = 8
    cuts = True

    def take_model(self) -> None:
        super().take_model()
        entailing = [place for place, label in enumerate(self.labels) if label.lower().startswith("entail")]
        if len(self.labels) < 2:
            raise ModelError(f"{self.model.model_dir} has one label, so it cannot judge a hypothesis.")
        if not entailing:
            warn(f"None of the labels {', '.join(self.labels[:5])} is entailment, so the last is taken for it.")
        self._entailment = entailing[0] if entailing else -1
        self._contradiction = -1 if self._entailment == 0 else 0

    def __call__(self, inputs: Any, candidate_labels: Any = None, **options: Any) -> Any:
        named = {} if candidate_labels is None else {"candidate_labels": candidate_labels}
        return super().__call__(inputs, **named, **options)

    def _check_options(self, options: Any) -> None:
        if not options.candidate_labels:
            raise ConfigError(f"{self.task} needs candidate_labels, such as ['travel', 'cooking'].")

    def preprocess(self, inputs: Any, options: ZeroShotOptions) -> Reading:
        premise = self.tokenizer.split(self._text_of(inputs))
        hypotheses = (options.hypothesis_template.replace("{}", label) for label in options.candidate_labels)
        pairs = ((premise, self.tokenizer.split(hypothesis)) for hypothesis in hypotheses)
        return Reading([self._fit.encoding(*pair, options=options, cut="first") for pair in pairs])

    def postprocess(self, outputs: Reading, options: ZeroShotOptions) -> dict[str, Any]:
        logits = np.stack(outputs.logits)
        if options.multi_label or len(logits) == 1:
            scores = scores_of(logits[:, self._entailment] - logits[:, self._contradiction], "sigmoid")
        else:
            scores = scores_of(logits[:, self._entailment], "softmax")
        return {**best_first(options.candidate_labels, scores), "truncated": outputs.truncated}

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        def by_label(result: Mapping[str, Any]) -> list[Array]:
            return [np.array(result["scores"])[np.argsort(result["labels"])]]

        options: dict[str, Any] = {"candidate_labels": ["travel", "work"], "hypothesis_template": "On {}."}
        options["multi_label"] = self._defaults.get("multi_label", False)
        text = reference.texts[0]
        theirs = reference.pipeline("zero-shot-classification", "AutoModelForSequenceClassification", text, **options)
        usual = {"max_input_tokens": None, "truncation": True, "on_error": "raise"}
        yield reference.compare("label scores", lambda: by_label(self(text, **options, **usual)), by_label(theirs))
