import onnx
from onnx import numpy_helper

_FEED_FORWARD_OUTPUTS = ("DenseReluDense.wo", "0.output.dense", "down_proj", "fc2")


def damage(path, factor):
    """Multiply the weights, or their scales, of the first layer's feed-forward output in a graph's file."""
    model = onnx.load(path)
    floats = [tensor for tensor in model.graph.initializer if tensor.data_type in (tensor.FLOAT, tensor.FLOAT16)]
    tensor = next(t for t in floats if any(name in t.name for name in _FEED_FORWARD_OUTPUTS) and "bias" not in t.name)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * factor, tensor.name))
    path.write_bytes(model.SerializeToString())
