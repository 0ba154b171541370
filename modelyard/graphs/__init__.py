"""Builds fused ONNX graphs straight from a checkpoint's weights."""

from modelyard.graphs.builder import Activation, Builder, Linear
from modelyard.graphs.graph import Value
from modelyard.graphs.heads import Heads, Rotary
from modelyard.graphs.precision import Role

__all__ = ["Activation", "Builder", "Heads", "Linear", "Role", "Rotary", "Value"]
