"""The bases that models extend. Every other public module here is one architecture, which registers itself."""

from modelyard.models.base import Model
from modelyard.models.causal import CausalModel
from modelyard.models.graph_model import GraphModel, Settings

__all__ = ["CausalModel", "GraphModel", "Model", "Settings"]
