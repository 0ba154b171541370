"""The bases that models extend. An architecture's own module registers it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from modelyard.models.backends.onnx.graph_model import GraphModel, Settings
from modelyard.models.base import Model
from modelyard.models.causal import CausalModel
from modelyard.models.causal_embedder import register_embedder
from modelyard.models.encoder import EncoderModel
from modelyard.models.encoder_decoder import EncoderDecoderModel
from modelyard.models.heads import Backbone, Head, register_encoder
from modelyard.models.image_encoder import ImageBackbone, ImageFeatures, ImageHead
from modelyard.models.image_protocols import ImageClassifier, ImageEncoder
from modelyard.models.protocols import (
    CtcModel,
    Encoder,
    Generator,
    MaskFiller,
    Seq2Seq,
    SequenceClassifier,
    SpanFinder,
    TextEncoder,
    TokenClassifier,
)

if TYPE_CHECKING:
    from modelyard.models.backends.pytorch.module import TorchModel as TorchModel

__all__ = [
    "Backbone",
    "CausalModel",
    "CtcModel",
    "Encoder",
    "EncoderDecoderModel",
    "EncoderModel",
    "Generator",
    "GraphModel",
    "Head",
    "ImageBackbone",
    "ImageClassifier",
    "ImageEncoder",
    "ImageFeatures",
    "ImageHead",
    "MaskFiller",
    "Model",
    "Seq2Seq",
    "SequenceClassifier",
    "Settings",
    "SpanFinder",
    "TextEncoder",
    "TokenClassifier",
    "register_embedder",
    "register_encoder",
]


def __getattr__(name: str) -> Any:
    """`TorchModel` imports torch, so it is made on first use."""
    if name != "TorchModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("modelyard.models.backends.pytorch.module").TorchModel
