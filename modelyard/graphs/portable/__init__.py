"""Layers on ONNX Runtime's own operators, which run on any processor and provider, and in other programs."""
