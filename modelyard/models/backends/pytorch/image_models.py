"""Any image classifier or image encoder that transformers has."""

from collections.abc import Collection, Mapping
from typing import Any

from modelyard.errors import ModelError, warn
from modelyard.graphs.graph import Array
from modelyard.models.backends.pytorch.checkpoint import TransformersModel, known_as
from modelyard.models.backends.pytorch.library import blamed
from modelyard.models.backends.pytorch.placement import import_torch
from modelyard.models.choice import TORCH_TYPE
from modelyard.models.image_protocols import ImageClassifier, ImageEncoder, ImageModel, is_classifier
from modelyard.registry import MODELS
from modelyard.runtime.process import Owner
from modelyard.tasks import Tasks


class TransformersImageModel(ImageModel, TransformersModel):
    encoder_decoder = False

    def loaded(self) -> None:
        if self.module.main_input_name != "pixel_values":
            raise ModelError(f"{self.model_dir} holds a {type(self.module).__name__}, which does not read images.")
        self._process = Owner()

    def read_outputs(self, outputs: Any) -> Mapping[str, Any]:
        """The tensors of `output_names`, from what the module returned."""
        raise NotImplementedError

    def run_images(self, pixel_values: Array) -> Mapping[str, Array]:
        self._process.check()
        torch, module = import_torch(), self.module
        with blamed(f"{type(module).__name__} failed"), torch.inference_mode():
            outputs = module(pixel_values=torch.from_numpy(pixel_values).to(self.device, module.dtype))
            return {name: tensor.float().cpu().numpy() for name, tensor in self.read_outputs(outputs).items()}


@MODELS.register_module(Tasks.image_classification, module_name=TORCH_TYPE)
class TransformersImageClassifier(ImageClassifier, TransformersImageModel):
    kind = "an image classifier"

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        known = known_as(config, "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING")
        return "AutoModelForImageClassification" if known else None

    def read_outputs(self, outputs: Any) -> Mapping[str, Any]:
        return {"logits": outputs[0]}


@MODELS.register_module(Tasks.image_feature_extraction, module_name=TORCH_TYPE)
class TransformersImageEncoder(ImageEncoder, TransformersImageModel):
    kind = "an image encoder"

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        return "AutoModel" if known_as(config, "MODEL_MAPPING") and "vocab_size" not in config else None

    def loaded(self) -> None:
        super().loaded()
        if (unused := self.unused_weights) and not is_classifier(self.checkpoint_config, ()):  # the pipeline's to warn
            warn(f"{self.model_dir} has {len(unused)} tensor(s), such as {unused[0]!r}, that its encoder does not use.")

    def needs(self, tensor: str) -> bool:
        return not tensor.startswith("pooler.dense.")

    def read_outputs(self, outputs: Any) -> Mapping[str, Any]:
        return features_of(outputs, self.missing_weights)


def features_of(outputs: Any, missing_weights: Collection[str]) -> dict[str, Any]:
    """A pooler that the checkpoint lacks has random weights, so the class token that it reads stands in for it."""
    pooled = outputs[0][:, 0] if "pooler.dense.weight" in missing_weights else getattr(outputs, "pooler_output", None)
    return {"hidden_states": outputs[0]} | ({} if pooled is None else {"pooled": pooled.flatten(1)})
