"""Joins native operators once the graph is whole, since only then is it known that nothing reads the values between.

`fuse` moves what stands around a Linear into it: a norm before it, and an activation, gate or residual after it.
`join_steps` then makes one Steps node of each run of native operators. `kernels/c/steps.h` describes its table.
"""

from collections import Counter

import numpy as np

from modelyard.graphs.graph import Array, Graph, Node, Value
from modelyard.graphs.native.input_sizes import ACTIVATIONS
from modelyard.graphs.native.operators import ATTENTION, LINEAR, NORM

_X, _WEIGHTS, _GATED, _GAIN, _SHIFT, _RESIDUAL = range(6)  # Linear's inputs
_KEEPING_ROWS = {LINEAR, NORM, ATTENTION, *ACTIVATIONS, "Split", "Mul"}
_LONGEST_BRANCH = 12  # nodes between the two ends of a residual connection
_QUICK_GELU_ALPHA = 1.702  # where a node gives none

_MOST_INPUTS, _MOST_SETTINGS = 8, 10

# The operators in the order of their numbers, each with the fields of its `Settings` in C.
_SETTINGS = {
    LINEAR: ("format", "features", "activation", "alpha", "epsilon"),
    NORM: ("epsilon",),
    ATTENTION: ("kind", "heads", "kv_heads", "size", "window", "offset", "half", "scale", "soft_cap"),
}
_FLOATS = ("alpha", "epsilon", "scale", "soft_cap")


def fuse(graph: Graph) -> None:
    """A fused node takes the place of the last of its parts. The others are left with no reader, and are dropped."""
    for rule in (_activation, _gate, _residual, _norm):
        graph.drop_unused()
        readers = Counter(value.name for node in graph.nodes for value in node.inputs if value)
        readers.update(value.name for value, _ in graph.outputs)
        for node in graph.nodes:
            rule(node, readers)


def _private(readers: Counter[str], value: Value | None, op: str) -> Node | None:
    """The node that makes `value`, if it is an `op` and only one node reads the value."""
    node = value and value.producer
    return node if value and node and node.op == op and readers[value.name] == 1 else None


def _become(node: Node, linear: Node) -> None:
    node.op, node.name = LINEAR, linear.name
    node.inputs, node.attributes = linear.inputs.copy(), linear.attributes.copy()


def _activation(node: Node, readers: Counter[str]) -> None:
    if node.op in ACTIVATIONS and len(node.inputs) == 1:
        linear = _private(readers, node.inputs[0], LINEAR)
        if linear and "activation" not in linear.attributes:
            added = {"activation": ACTIVATIONS[node.op], "alpha": node.attributes.get("alpha", _QUICK_GELU_ALPHA)}
            _become(node, linear)
            node.attributes |= added


def _gate(node: Node, readers: Counter[str]) -> None:
    for first, second in _both_orders(node, "Mul"):
        gate, up = _private(readers, first, LINEAR), _private(readers, second, LINEAR)
        if gate and up and gate.inputs[_X] is up.inputs[_X] and not any(gate.inputs[_GATED:] + up.inputs[_GATED:]):
            plain = {key: gate.attributes[key] for key in ("format", "features")}
            if up.attributes == plain:  # alike, and not activated
                _become(node, gate)
                node.inputs[_GATED] = up.inputs[_WEIGHTS]
                return


def _residual(node: Node, readers: Counter[str]) -> None:
    for first, second in _both_orders(node, "Add"):
        linear = _private(readers, first, LINEAR)
        if linear and not linear.inputs[_RESIDUAL] and _same_shape(linear, second):
            _become(node, linear)
            node.inputs[_RESIDUAL] = second
            return


def _norm(node: Node, readers: Counter[str]) -> None:
    if node.op == LINEAR and (norm := _private(readers, node.inputs[_X], NORM)):
        node.inputs[_X], node.inputs[_GAIN], node.inputs[_SHIFT] = norm.inputs
        node.attributes |= norm.attributes


def _same_shape(linear: Node, earlier: Value | None) -> bool:
    """Whether a product's result is sure to have the shape of a value that it comes from. Other sums may broadcast."""
    value, attended = linear.inputs[_X], False
    for _ in range(_LONGEST_BRANCH):
        node = value and value.producer
        if value is earlier or not node or not (attended or node.op in _KEEPING_ROWS):
            break
        attended |= node.op == ATTENTION  # it has a row for each token, however its inputs were reshaped on the way
        value = node.inputs[0]
    return earlier is not None and value is earlier and earlier.width == linear.attributes["features"]


def _both_orders(node: Node, op: str) -> list[list[Value | None]]:
    return [node.inputs, node.inputs[::-1]] if node.op == op else []


def join_steps(graph: Graph) -> None:
    """A run ends at another operator that needs one of its results. Those that do not are moved before it."""
    graph.drop_unused()
    last_reader = {value.name: node for node in graph.nodes for value in node.inputs if value}
    public = {value.name for value, _ in graph.outputs}
    public.update(value.name for node in graph.nodes if node.op not in _SETTINGS for value in node.inputs if value)
    nodes: list[Node] = []
    run: dict[str, Node] = {}

    def end_run() -> None:
        if run:
            inside = set(run.values())
            outputs = [name for name in run if name in public or last_reader[name] not in inside]
            nodes.append(_steps_node(graph, list(run.values()), outputs))
            run.clear()

    for node in graph.nodes:
        if node.op in _SETTINGS:
            run[node.outputs[0]] = node
            continue
        if any(value and value.name in run for value in node.inputs):
            end_run()
        nodes.append(node)
    end_run()
    graph.nodes = nodes


def step_row(op: str, output: int, slots: list[int], settings: dict[str, float]) -> Array:
    fields = [np.array(settings.get(key, 0), np.float32 if key in _FLOATS else np.int32) for key in _SETTINGS[op]]
    inputs = slots + [-1] * (_MOST_INPUTS - len(slots))
    words = [field.view(np.int32) for field in fields] + [0] * (_MOST_SETTINGS - len(fields))
    return np.array([list(_SETTINGS).index(op), output, *inputs, *words], np.int32)


def _steps_node(graph: Graph, run: list[Node], outputs: list[str]) -> Node:
    results = [node.outputs[0] for node in run]
    read: dict[str, Value] = {value.name: value for node in run for value in node.inputs if value}
    inputs = [value for name, value in read.items() if name not in results]
    slots = {name: slot for slot, name in enumerate([*(value.name for value in inputs), *results], 1)}
    places = {name: place for place, name in enumerate(outputs)}
    rows = []
    for node in run:
        sources = [slots[value.name] if value else -1 for value in node.inputs]
        rows.append(step_row(node.op, places.get(node.outputs[0], -1), sources, node.attributes))
    name = graph.unique(f"{run[0].name}..{run[-1].name}")
    return Node("modelyard:Steps", name, [graph.constant(np.stack(rows), "steps"), *inputs], outputs, {})
