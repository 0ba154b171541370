"""image-feature-extraction: a vector for an image, or its encoder's last hidden states."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from modelyard.errors import ConfigError
from modelyard.graphs.graph import Array
from modelyard.models.backends.pytorch.image_models import features_of
from modelyard.models.backends.pytorch.library import load_pretrained
from modelyard.models.image_protocols import ImageEncoder
from modelyard.pipelines import Check, Options, Reference
from modelyard.pipelines.imaging import ImagePipeline
from modelyard.registry import register_task
from modelyard.registry.tasks import has_head
from modelyard.tasks import Inputs, OutputKeys, Tasks


class ImageFeatureOptions(Options):
    pool: bool = True


class ImageEmbedding(TypedDict):
    img_embedding: Array  # [hidden]. Without `pool`, [tokens, hidden] or [channels, rows, columns]


def _is_bare_encoder(config: Mapping[str, Any], files: Collection[str]) -> bool:
    return "num_channels" in config and "vocab_size" not in config and has_head("Model")(config, files)


@register_task(
    Tasks.image_feature_extraction,
    default_model="facebook/dinov2-small",
    input=Inputs.IMAGE,
    result_keys=(OutputKeys.IMG_EMBEDDING,),
    priority=1,
    keywords=("image-embed", "img"),
    recognises=_is_bare_encoder,
)
class ImageFeatureExtractionPipeline(ImagePipeline):
    Options = ImageFeatureOptions
    model_protocol = ImageEncoder

    def postprocess(self, outputs: dict[str, Array], pool: bool) -> ImageEmbedding:
        if pool and "pooled" not in outputs:
            raise ConfigError(f"{self.model.repository.source} has no pooled output. Pass pool=False.")
        return {"img_embedding": outputs["pooled" if pool else "hidden_states"]}

    def result_checks(
        self, reference: Reference, inputs: list[Any], images: Sequence[Any], processor: Any
    ) -> Iterator[Check]:
        with reference.running():
            model, report = load_pretrained("AutoModel", Path(reference.folder), "float32")
            outputs = [model(**processor(images=image, return_tensors="pt")) for image in images]
            theirs = [features_of(each, report["missing_keys"]) for each in outputs]

        def compare(name: str, output: str) -> Check:
            def ours() -> list[Array]:
                found = self(inputs, pool=output == "pooled", on_error="raise")
                return [each["img_embedding"].ravel() for each in found]

            return reference.compare(name, ours, [each[output].numpy().ravel() for each in theirs])

        yield compare("hidden states", "hidden_states")
        if "pooled" in theirs[0]:
            yield compare("pooled vectors", "pooled")
