"""An fp32 output head that need not read all of its weights when only the likeliest token matters."""

from collections.abc import Callable

import numpy as np

from modelyard.generation.decoder import EXACT_BEST
from modelyard.graphs.graph import Array, Graph, Value

_LEAST_VOCABULARY = 8192
_LEAST_SHARE = 0.1  # of the weights that a step multiplies by. Below it, the gain does not repay the memory
_LENGTH = 64
_SAFETY = 4.0

Head = Callable[[Value], Value]


def pays(head: Array, other_weights: int) -> bool:
    return len(head) >= _LEAST_VOCABULARY and head.size >= _LEAST_SHARE * (other_weights + head.size)


def shortlisted(x: Value, exact: Head, rough: Head, weight: Value) -> Value:
    """For the first `shortlist_rows` rows, a `rough` head lists the likeliest tokens, and only those are rescored.

    Rescoring also shows how far off the rough scores are. A row whose best tokens do not lead the end of the list by
    several times that error goes through the `exact` head after all, as the other rows do.
    """
    graph = x.graph
    count = graph.input("shortlist_rows", np.int64, [1], default=np.zeros(1, np.int64))
    tried = graph.op("Slice", x, graph.ints([0]), count, width=x.width)
    scores = rough(tried)
    estimates = graph.op("TopK", scores, graph.ints([_LENGTH]))
    tokens = graph.further_output(estimates)
    listed = graph.op("Gather", weight, tokens).cast(x.dtype)
    rescored = graph.op("Flatten", graph.op("MatMul", listed, graph.op("Unsqueeze", tried, graph.ints([2]))))

    error = _largest(graph, graph.op("Abs", graph.op("Sub", rescored, estimates)), 1)
    lead = graph.op("Sub", _largest(graph, rescored, EXACT_BEST), graph.op("Gather", estimates, graph.ints(-1), axis=1))
    certain = graph.op("Greater", lead, error * _SAFETY, dtype=bool)  # false for NaN

    untried = graph.op("Sub", *(graph.op("Shape", value, dtype=np.int64, end=1) for value in (x, tried)))
    pads = graph.op("Concat", graph.ints([0]), untried, axis=0)
    doubtful = graph.op("Not", graph.op("Pad", certain, pads))
    rows = graph.op("Transpose", graph.op("NonZero", doubtful, dtype=np.int64))
    redone = exact(graph.op("GatherND", x, rows, width=x.width))
    merged = graph.op("Pad", graph.op("ScatterElements", scores, tokens, rescored, axis=1), pads, None, graph.ints([0]))
    return graph.op("ScatterND", merged, rows, redone, width=scores.width)


def _largest(graph: Graph, x: Value, place: int) -> Value:
    """Each row's `place`-th largest value."""
    top = graph.op("TopK", x, graph.ints([place]))
    graph.further_output(top)
    return graph.op("Gather", top, graph.ints(-1), axis=1)
