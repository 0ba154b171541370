"""A mixture of experts, on ONNX Runtime's fused operators."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from modelyard.graphs.graph import Array, Graph, Value
from modelyard.graphs.heads import Experts
from modelyard.graphs.portable.products import BLOCK_SIZES, round_blocks
from modelyard.graphs.precision import Role, Target


def mix_experts(x: Value, scores: Value, experts: Experts, name: str, target: Target, role: Role) -> Value:
    graph, (gates, ups, downs), bits = x.graph, experts.matrices, target.bits(role)
    dtype = np.dtype(np.float32) if target.device == "cpu" else x.dtype  # the CPU's operators take nothing else
    inner = (np.stack(pair, axis=1).reshape(-1, pair[0].shape[1]) for pair in zip(gates(), ups(), strict=True))
    settings: dict[str, Any] = {
        "k": experts.routing.chosen,
        "normalize_routing_weights": int(experts.routing.normalised),
    }
    settings |= {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
    inputs: list[Value | None] = [x.cast(dtype), scores.cast(dtype)]
    # On the CPU, QMoE always normalises. And blocks must fill the rows evenly. The published models meet both.
    even = bits and not any(width % BLOCK_SIZES[bits] for width in (x.width or 0, experts.inner_width))
    quantised = even and experts.routing.normalised
    for matrices in (inner, downs()):
        if bits and quantised:
            inputs += [*_blocks(graph, matrices, bits, dtype, name), None]
            settings |= {"expert_weight_bits": bits, "block_size": BLOCK_SIZES[bits], "weights_prepacked": 0}
        else:
            inputs += [graph.joined((matrix.astype(dtype)[None] for matrix in matrices), name), None]
    op = "com.microsoft:QMoE" if quantised else "com.microsoft:MoE"
    return graph.op(op, *inputs, name=name, width=x.width, **settings).cast(x.dtype)


def _blocks(graph: Graph, matrices: Iterable[Array], bits: int, dtype: np.dtype[Any], name: str) -> list[Value]:
    """The levels, and their scales."""
    scales: list[Array] = []

    def levels() -> Iterator[Array]:
        for matrix in matrices:
            rounded, steps = round_blocks(matrix.astype(np.float32), bits)
            scales.append(steps.astype(dtype))
            yield rounded.reshape(1, len(matrix), -1)

    return [graph.joined(levels(), name), graph.constant(np.stack(scales), f"{name}.scales")]
