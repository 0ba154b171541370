"""Whisper as one ONNX graph, from the bytes of an audio file to text. docs/single-file.md gives the signature."""
