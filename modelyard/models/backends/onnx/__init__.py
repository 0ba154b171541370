"""Runs graphs on ONNX Runtime: building and opening them, their runners, and the attention cache."""

from modelyard.models.backends.onnx.exported_encoder import OnnxEncoder

__all__ = ["OnnxEncoder"]
