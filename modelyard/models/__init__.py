"""The bases that models extend. An architecture's own module registers it."""

from modelyard.models.base import Model
from modelyard.models.causal import CausalModel
from modelyard.models.encoder import EncoderModel
from modelyard.models.encoder_decoder import EncoderDecoderModel
from modelyard.models.graph_model import GraphModel, Settings

__all__ = ["CausalModel", "EncoderDecoderModel", "EncoderModel", "GraphModel", "Model", "Settings"]
