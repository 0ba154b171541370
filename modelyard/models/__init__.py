"""The bases that models extend. An architecture's own module registers it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from modelyard.models.backends.onnx.graph_model import GraphModel, Settings
from modelyard.models.base import Model
from modelyard.models.causal import CausalModel
from modelyard.models.encoder import EncoderModel
from modelyard.models.encoder_decoder import EncoderDecoderModel
from modelyard.models.image_encoder import ImageBackbone, ImageFeatures, ImageHead
from modelyard.models.image_protocols import ImageClassifier, ImageEncoder
from modelyard.models.protocols import Encoder, Generator, Seq2Seq, TextEncoder

if TYPE_CHECKING:
    from modelyard.models.backends.pytorch.module import TorchModel as TorchModel

__all__ = [
    "CausalModel",
    "Encoder",
    "EncoderDecoderModel",
    "EncoderModel",
    "Generator",
    "GraphModel",
    "ImageBackbone",
    "ImageClassifier",
    "ImageEncoder",
    "ImageFeatures",
    "ImageHead",
    "Model",
    "Seq2Seq",
    "Settings",
    "TextEncoder",
]


def __getattr__(name: str) -> Any:
    """`TorchModel` imports torch, so it is made on first use."""
    if name != "TorchModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("modelyard.models.backends.pytorch.module").TorchModel
