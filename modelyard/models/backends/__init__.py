"""What runs a model: ONNX Runtime, PyTorch, or PyTorch split over ranks."""
