"""ONNX Runtime: devices, threads, sessions, buffers, cancellation, and the cache of built graphs."""
