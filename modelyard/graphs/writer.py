"""Turns a graph into an ONNX file. Only a first load imports this module, and with it `onnx`."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelyard.graphs.graph import Array, Graph, Node, Shape, Stored, Value

# onnx's own defaults run ahead of what ONNX Runtime loads.
_OPSET = 21
_OPSET_WITH_ATTENTION = 23
_IR_VERSION = 10


def write_graph(graph: Graph, path: Path, data_name: str) -> None:
    graph.drop_unused()
    nodes = graph.nodes
    used = {value.name for node in nodes for value in node.inputs if value}
    proto = helper.make_graph(
        [_node(node) for node in nodes],
        path.stem,
        [_port(*port) for port in graph.inputs],
        [_port(*port) for port in graph.outputs],
        [_tensor(name, constant, data_name) for name, constant in graph.constants.items() if name in used],
    )
    standard = _OPSET_WITH_ATTENTION if any(node.op == "Attention" for node in nodes) else _OPSET
    domains = {"com.microsoft", *(node.op.rpartition(":")[0] for node in nodes)} - {""}
    opsets = [helper.make_opsetid("", standard), *(helper.make_opsetid(domain, 1) for domain in sorted(domains))]
    model = helper.make_model(proto, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="modelyard")
    helper.set_model_props(model, graph.metadata)
    path.write_bytes(model.SerializeToString())


def _node(node: Node) -> onnx.NodeProto:
    domain, _, op = node.op.rpartition(":")
    attributes: dict[str, Any] = {
        key: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
        for key, value in node.attributes.items()
    }
    inputs = [value.name if value else "" for value in node.inputs]
    while not inputs[-1]:
        inputs.pop()
    return helper.make_node(op, inputs, node.outputs, node.name, domain=domain, **attributes)


def _port(value: Value, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _tensor(name: str, constant: Array | Stored, data_name: str) -> onnx.TensorProto:
    if not isinstance(constant, Stored):
        return numpy_helper.from_array(constant, name)
    tensor = onnx.TensorProto(
        name=name,
        dims=constant.shape,
        data_type=helper.np_dtype_to_tensor_dtype(constant.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    for key, value in {"location": data_name, "offset": constant.offset, "length": constant.length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
