"""Tiny ONNX files, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser

WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2)
LINEAR = "(float[batch, 3] x) => (float[batch, 2] y) { y = MatMul(x, w) }"


def write(path, text=LINEAR, *, data=None, metadata=None):
    """`data` is the location of the weights `w`, if they are to be external. It is written only inside the folder."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> graph {text}')
    path.parent.mkdir(parents=True, exist_ok=True)
    if any("w" in node.input for node in model.graph.node):
        weights = onnx.numpy_helper.from_array(WEIGHTS, "w")
        if data:
            externalise(weights, data)
            if not data.startswith(("/", "..")):
                (path.parent / data).parent.mkdir(parents=True, exist_ok=True)
                (path.parent / data).write_bytes(WEIGHTS.tobytes())
        model.graph.initializer.append(weights)
    onnx.helper.set_model_props(model, metadata or {})
    path.write_bytes(model.SerializeToString())
    return path


def externalise(tensor, location):
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")


def rows(count, seed=0):
    return np.random.default_rng(seed).integers(-9, 9, (count, 3)).astype(np.float32)


def as_hub_snapshot(root):
    """A linear model laid out as Hugging Face's cache does it: each file a link to a blob of another name."""
    write(root / "blobs" / "graph", data="w.bin")
    (root / "blobs" / "w.bin").rename(root / "blobs" / "weights")
    snapshot = root / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/graph")
    (snapshot / "w.bin").symlink_to("../../blobs/weights")
    return snapshot
