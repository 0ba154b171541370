"""The layers that differ between the two kinds of graph, in their portable form."""

from collections.abc import Sequence

from modelyard.graphs.batch import Batch, DecoderBatch, EncoderBatch, FrameBatch
from modelyard.graphs.graph import Array, Value
from modelyard.graphs.heads import Experts, Heads, Rotary
from modelyard.graphs.portable.attention import CachedAttention, CrossAttention, FullAttention
from modelyard.graphs.portable.experts import mix_experts
from modelyard.graphs.portable.products import RowProducts, block_product, float_product
from modelyard.graphs.portable.states import StateLayers
from modelyard.graphs.precision import Role, Target


class PortableOperators:
    def __init__(self, batch: Batch, target: Target) -> None:
        self._batch, self._graph, self._target = batch, batch.graph, target
        self._row_product = RowProducts(batch.graph)
        self.attention: CachedAttention | FullAttention
        if isinstance(batch, DecoderBatch):
            self.attention, self.cross_attention = CachedAttention(batch), CrossAttention(batch)
            states = StateLayers(batch)
            self.convolution, self.delta_rule = states.convolution, states.delta_rule
        else:
            assert isinstance(batch, EncoderBatch | FrameBatch)
            self.attention = FullAttention(batch, target)

    def product(self, x: Value, weight: Array, bias: Array | None, name: str, role: Role, shift: Array | None) -> Value:
        if shift is not None:
            x, weight = x * self._graph.constant((1 / shift).astype(x.dtype)), weight * shift
        offset = None if bias is None else self._graph.constant(bias.astype(x.dtype), f"{name}.bias")
        if not (bits := self._target.bits(role)):
            return float_product(x, weight, offset, name)
        if self._target.by_rows(role):
            return self._row_product(x, weight, offset, name)
        return block_product(x, weight, offset, name, bits)

    def norm(self, x: Value, arrays: Sequence[Array], name: str, epsilon: float) -> Value:
        if (size := arrays[0].size) != x.width:  # head by head
            graph = self._graph
            heads = self.norm(graph.op("Reshape", x, graph.ints([-1, size]), width=size), arrays, name, epsilon)
            return graph.op("Reshape", heads, graph.ints([-1, x.width or 0]), width=x.width)
        scales = [self._graph.constant(array.astype(x.dtype), name) for array in arrays]
        op, addition = "LayerNormalization" if len(scales) > 1 else "SimplifiedLayerNormalization", x.producer
        # On a CPU, SkipLayerNormalization takes four times as long as the two nodes that it would replace.
        slower = op == "LayerNormalization" and self._target.device == "cpu"
        if slower or addition is None or addition.op != "Add" or not all(v and v.producer for v in addition.inputs):
            return self._graph.op(op, x, *scales, name=name, width=x.width, axis=-1, epsilon=epsilon)
        # A residual addition becomes part of the norm's node, which hands the sum on as its fourth output.
        addition.op, addition.name = f"com.microsoft:Skip{op}", self._graph.unique(f"{name}/Skip{op}")
        addition.inputs += scales
        addition.attributes = {"epsilon": epsilon}
        addition.outputs = [addition.name, "", "", x.name]
        return Value(self._graph, addition.name, x.dtype, x.width, addition)

    def rotates(self, rotary: Rotary, heads: Heads) -> bool:
        """Whether `attention` can apply it."""
        whole = 2 * len(rotary.frequencies) == heads.size
        return isinstance(self._batch, DecoderBatch) and whole and rotary.while_short is None

    def experts(self, x: Value, scores: Value, experts: Experts, name: str, role: Role) -> Value:
        return mix_experts(x, scores, experts, name, self._target, role)

    def distance_bias(self, table: Array, name: str) -> Value:
        graph, reach = self._graph, len(table) // 2
        rows = graph.op("Clip", self._batch.distances, graph.ints(-reach), graph.ints(reach)) + reach
        return graph.op("Transpose", graph.op("Gather", graph.constant(table, name), rows), perm=[0, 3, 1, 2])
