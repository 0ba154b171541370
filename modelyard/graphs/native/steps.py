"""Makes one Steps node of each run of native operators. `kernels/c/steps.h` describes its table."""

import numpy as np

from modelyard.graphs.graph import Array, Graph, Node, Value
from modelyard.graphs.native.operators import ATTENTION, COMBINE, CONVOLUTION, DELTA_RULE, EXPERTS, LINEAR, NORM

_MOST_INPUTS, _MOST_SETTINGS = 8, 10

# The operators in the order of their numbers, each with the fields of its `Settings` in C.
SETTINGS = {
    LINEAR: ("format", "features", "activation", "alpha", "epsilon"),
    NORM: ("epsilon",),
    ATTENTION: ("kind", "heads", "kv_heads", "size", "window", "offset", "half", "scale", "soft_cap"),
    COMBINE: ("start", "features", "activation", "alpha", "factor", "multiplies"),
    EXPERTS: ("format", "features", "chosen", "normalised"),
    CONVOLUTION: ("offset",),
    DELTA_RULE: ("key_count", "key_size", "value_count", "value_size", "offset"),
}
_FLOATS = ("alpha", "epsilon", "scale", "soft_cap", "factor")


def join_steps(graph: Graph) -> None:
    """A run ends at another operator that needs one of its results. Those that do not are moved before it."""
    graph.drop_unused()
    last_reader = {value.name: node for node in graph.nodes for value in node.inputs if value}
    public = {value.name for value, _ in graph.outputs}
    public.update(value.name for node in graph.nodes if node.op not in SETTINGS for value in node.inputs if value)
    nodes: list[Node] = []
    run: dict[str, Node] = {}

    def end_run() -> None:
        if run:
            inside = set(run.values())
            outputs = [name for name in run if name in public or last_reader[name] not in inside]
            nodes.append(_steps_node(graph, list(run.values()), outputs))
            run.clear()

    for node in graph.nodes:
        if node.op in SETTINGS:
            run[node.outputs[0]] = node
            continue
        if any(value and value.name in run for value in node.inputs):
            end_run()
        nodes.append(node)
    end_run()
    graph.nodes = nodes


def step_row(op: str, output: int, slots: list[int], settings: dict[str, float]) -> Array:
    fields = [np.array(settings.get(key, 0), np.float32 if key in _FLOATS else np.int32) for key in SETTINGS[op]]
    inputs = slots + [-1] * (_MOST_INPUTS - len(slots))
    words = [field.view(np.int32) for field in fields] + [0] * (_MOST_SETTINGS - len(fields))
    return np.array([list(SETTINGS).index(op), output, *inputs, *words], np.int32)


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
