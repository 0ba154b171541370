"""Computes the end of an encoder for those tokens alone that its head reads."""

from collections.abc import Callable

from modelyard.graphs.graph import Value
from modelyard.graphs.native.input_sizes import ACTIVATIONS
from modelyard.graphs.native.operators import ATTENTION, LINEAR, NORM

_ROW_BY_ROW = {LINEAR, NORM, *ACTIVATIONS, "Add", "Mul"}


def keep_rows(x: Value, rows: Callable[[], Value]) -> Value:
    """Those rows of `x`, which nothing else may read. Past the last attention no token sees another, so the rest go."""
    graph = x.graph
    cut = max((place + 1 for place, node in enumerate(graph.nodes) if node.op == ATTENTION), default=0)
    tail = graph.nodes[cut:]
    if not cut or x.producer not in tail or any(node.op not in _ROW_BY_ROW for node in tail):
        return graph.op("Gather", x, rows(), width=x.width)
    del graph.nodes[cut:]
    places = rows()
    earlier = {value: None for node in tail for value in node.inputs if value and value.producer not in (None, *tail)}
    kept = {value: graph.op("Gather", value, places, width=value.width) for value in earlier}
    for node in tail:
        node.inputs = [value and kept.get(value, value) for value in node.inputs]
    graph.nodes += tail
    return x
