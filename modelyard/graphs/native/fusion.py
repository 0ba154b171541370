"""Joins native operators once the graph is whole, since only then is it known that nothing reads the values between.

What stands around a Linear moves into it: a norm before it, and an activation, gate or residual after it. Other work
on single elements becomes a Combine, so that it does not end a run of native operators.
"""

from collections import Counter
from typing import Any

from modelyard.graphs.graph import Graph, Node, Value
from modelyard.graphs.native.input_sizes import ACTIVATIONS
from modelyard.graphs.native.operators import COMBINE, LINEAR, NORM
from modelyard.graphs.native.steps import SETTINGS

_X, _WEIGHTS, _GATED, _GAIN, _SHIFT, _RESIDUAL = range(6)  # Linear's inputs
_QUICK_GELU_ALPHA = 1.702  # where a node gives none


class _Facts:
    """What is known of a graph's values."""

    def __init__(self, graph: Graph) -> None:
        self._constants: dict[str, Any] = graph.constants
        self._readers = Counter(value.name for node in graph.nodes for value in node.inputs if value)
        self._readers.update(value.name for value, _ in graph.outputs)
        self._row_sources: dict[str, str] = {}  # for each value, the earliest one that is sure to have the same rows
        for node in graph.nodes:
            if (x := node.inputs[0]) and (node.op in SETTINGS or self.as_combines(node)):
                self._row_sources |= dict.fromkeys(node.outputs, self._rows_of(x))

    def private(self, value: Value | None, op: str) -> Node | None:
        """The node that makes `value`, if it is an `op` and only one node reads the value."""
        node = value and value.producer
        return node if value and node and node.op == op and self._readers[value.name] == 1 else None

    def same_shape(self, first: Value | None, second: Value | None) -> bool:
        """Other operands may broadcast."""
        return bool(first and second and first.width == second.width and self._rows_of(first) == self._rows_of(second))

    def as_combines(self, node: Node) -> list[dict[str, Any]]:
        """For each of its outputs, the settings with which a Combine would make it. Empty if none can."""
        x, other = [*node.inputs, None][:2]
        if not (x and x.width and any(value and value.name in self._row_sources for value in node.inputs)):
            return []
        plain, constant = {"features": x.width, "factor": 1}, self._constants.get(other.name) if other else None
        if node.op in ACTIVATIONS and not other:
            return [plain | _activating(node)]
        if node.op in ("Add", "Mul") and self.same_shape(x, other):
            return [plain | {"multiplies": node.op == "Mul"}]
        if node.op == "Mul" and constant is not None and constant.shape == ():
            return [plain | {"factor": constant}]
        if node.op == "Split" and node.attributes == {"axis": -1} and constant is not None:
            return [
                plain | {"start": end - n, "features": n} for n, end in zip(constant, constant.cumsum(), strict=True)
            ]
        return []

    def _rows_of(self, value: Value) -> str:
        return self._row_sources.get(value.name, value.name)


def fuse(graph: Graph) -> None:
    """A fused node takes the place of the last of its parts. The others are left with no reader, and are dropped."""
    for rule in (_activation, _gate, _residual, _norm):
        graph.drop_unused()
        facts = _Facts(graph)
        for node in graph.nodes:
            rule(node, facts)
    graph.drop_unused()
    facts = _Facts(graph)
    graph.nodes = [each for node in graph.nodes for each in _combines(node, facts) or [node]]


def _become(node: Node, linear: Node) -> None:
    node.op, node.name = LINEAR, linear.name
    node.inputs, node.attributes = linear.inputs.copy(), linear.attributes.copy()


def _activating(node: Node) -> dict[str, Any]:
    return {"activation": ACTIVATIONS[node.op], "alpha": node.attributes.get("alpha", _QUICK_GELU_ALPHA)}


def _activation(node: Node, facts: _Facts) -> None:
    if node.op in ACTIVATIONS and len(node.inputs) == 1:
        linear = facts.private(node.inputs[0], LINEAR)
        if linear and "activation" not in linear.attributes:
            added = _activating(node)
            _become(node, linear)
            node.attributes |= added


def _gate(node: Node, facts: _Facts) -> None:
    for first, second in _both_orders(node, "Mul"):
        gate, up = facts.private(first, LINEAR), facts.private(second, LINEAR)
        if gate and up and gate.inputs[_X] is up.inputs[_X] and not any(gate.inputs[_GATED:] + up.inputs[_GATED:]):
            plain = {key: gate.attributes[key] for key in ("format", "features")}
            if up.attributes == plain:  # alike, and not activated
                _become(node, gate)
                node.inputs[_GATED] = up.inputs[_WEIGHTS]
                return


def _residual(node: Node, facts: _Facts) -> None:
    for first, second in _both_orders(node, "Add"):
        linear = facts.private(first, LINEAR)
        if linear and not linear.inputs[_RESIDUAL] and facts.same_shape(first, second):
            _become(node, linear)
            node.inputs[_RESIDUAL] = second
            return


def _norm(node: Node, facts: _Facts) -> None:
    if node.op == LINEAR and (norm := facts.private(node.inputs[_X], NORM)):
        x, gain, shift = norm.inputs
        if x and gain and x.width == gain.width:  # and not head by head
            node.inputs[_X], node.inputs[_GAIN], node.inputs[_SHIFT] = x, gain, shift
            node.attributes |= norm.attributes


def _combines(node: Node, facts: _Facts) -> list[Node]:
    return [
        Node(COMBINE, output, node.inputs[: 1 + ("multiplies" in settings)], [output], settings)
        for output, settings in zip(node.outputs, facts.as_combines(node), strict=False)
    ]


def _both_orders(node: Node, op: str) -> list[list[Value | None]]:
    return [node.inputs, node.inputs[::-1]] if node.op == op else []
