"""Builds fused ONNX graphs straight from a checkpoint's weights."""

from modelyard.graphs.builder import Activation, Builder, Linear
from modelyard.graphs.graph import Value
from modelyard.graphs.heads import DeltaHeads, Heads, Rotary, Routing
from modelyard.graphs.precision import Role

__all__ = ["Activation", "Builder", "DeltaHeads", "Heads", "Linear", "Role", "Rotary", "Routing", "Value"]
