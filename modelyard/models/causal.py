"""The base of decoder-only language models."""

from collections.abc import Mapping
from typing import ClassVar

from modelyard.graphs import Builder, Value
from modelyard.graphs.batch import DecoderBatch
from modelyard.graphs.graph import Graph
from modelyard.graphs.precision import Target
from modelyard.models.generating import GeneratingModel, output_logits
from modelyard.models.graph_decoder import GraphDecoder
from modelyard.models.graph_model import ExportOptions, GraphRecipe
from modelyard.models.weights import Weights


class CausalModel(GeneratingModel):
    """A subclass declares its `Settings`, and writes its forward pass in `build`."""

    graph_names: ClassVar[tuple[str, ...]] = ("decoder",)

    def build(self, g: Builder, tokens: Value) -> Value:
        """The forward pass, from token ids to the result of `g.head`."""
        raise NotImplementedError

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def decoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = DecoderBatch(graph)
            output_logits(self.build(Builder(batch, weights, target), batch.tokens))

        return {"decoder": decoder}

    def _new_decoder(self) -> GraphDecoder:
        return GraphDecoder(self.sessions["decoder"])
