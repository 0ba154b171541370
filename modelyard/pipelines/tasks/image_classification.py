"""image-classification: an image's likeliest labels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt

from modelyard.graphs.graph import Array
from modelyard.models.image_protocols import ImageClassifier, is_classifier
from modelyard.pipelines import Check, Options, Reference
from modelyard.pipelines.imaging import ImagePipeline
from modelyard.pipelines.scoring import Function, Labelled, best_first, scores_of, usual_function
from modelyard.registry import register_task
from modelyard.tasks import Inputs, OutputKeys, Tasks


class ImageClassificationOptions(Options):
    top_k: PositiveInt | None = 5
    function_to_apply: Function | None = None


@register_task(
    Tasks.image_classification,
    default_model="microsoft/resnet-50",
    input=Inputs.IMAGE,
    result_keys=(OutputKeys.LABELS, OutputKeys.SCORES),
    keywords=("image-class", "vision", "photo"),
    recognises=is_classifier,
)
class ImageClassificationPipeline(ImagePipeline):
    Options = ImageClassificationOptions
    model_protocol = ImageClassifier

    def take_model(self) -> None:
        self._labels = self.model.labels
        self._function = usual_function(self.model.checkpoint_config, len(self._labels))

    def postprocess(self, outputs: dict[str, Array], options: ImageClassificationOptions) -> Labelled:
        scores = scores_of(outputs["logits"], options.function_to_apply or self._function)
        return best_first(self._labels, scores, options.top_k)

    def result_checks(
        self, reference: Reference, inputs: list[Any], images: Sequence[Any], processor: Any
    ) -> Iterator[Check]:
        model = reference.load("AutoModelForImageClassification")

        def compare(name: str, function: Function | None) -> Check:
            with reference.running():
                classify = reference.transformers.pipeline(
                    Tasks.image_classification, model, image_processor=processor, device="cpu"
                )
                results = classify(list(images), top_k=len(self._labels), function_to_apply=function)
            theirs = [_by_label((each["label"], each["score"]) for each in result) for result in results]

            def ours() -> list[Array]:
                found = self(inputs, top_k=None, function_to_apply=function, on_error="raise")
                return [_by_label(zip(each["labels"], each["scores"], strict=True)) for each in found]

            return reference.compare(name, ours, theirs, logits=function == "none")

        yield compare("logits", "none")
        yield compare("scores", None)


def _by_label(scored: Iterable[tuple[str, float]]) -> Array:
    """One row. A label may occur twice, as ImageNet's "crane" does."""
    return np.array([[score for _, score in sorted(scored)]])
