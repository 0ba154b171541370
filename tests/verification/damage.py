import numpy as np
import onnx
from onnx import numpy_helper

_FEED_FORWARD_OUTPUTS = ("DenseReluDense.wo", "0.output.dense", "down_proj", "fc2")


def damage(path, factor):
    """Multiply the weights, or their scales, of the first layer's feed-forward output in a graph's file."""
    model = onnx.load(path)
    kinds = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    native = any(node.domain == "modelyard" for node in model.graph.node)
    tensors = [t for t in model.graph.initializer if (t.data_type == t.UINT8 if native else t.data_type in kinds)]
    tensor = next(t for t in tensors if any(name in t.name for name in _FEED_FORWARD_OUTPUTS) and "bias" not in t.name)
    array = numpy_helper.to_array(tensor).copy()
    numbers = array[:, 64:128].view(np.float32) if native else array  # a packed panel's scales
    numbers *= factor
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    path.write_bytes(model.SerializeToString())
