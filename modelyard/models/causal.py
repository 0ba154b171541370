"""The base of decoder-only language models."""

import functools
from collections.abc import Mapping
from typing import ClassVar

from modelyard.graphs import Builder, Role, Value
from modelyard.graphs.batch import DecoderBatch
from modelyard.graphs.graph import Graph
from modelyard.graphs.precision import Target
from modelyard.models.generating import GeneratingModel, output_logits
from modelyard.models.graph_decoder import GraphDecoder
from modelyard.models.graph_model import ExportOptions, GraphRecipe
from modelyard.models.weights import Weights

# In bytes. Integer rows take more nodes than blocks do, which only a small model feels, and only for a few tokens. It
# can also afford its weights in both forms.
SMALL_CHECKPOINT = 10**9


class CausalModel(GeneratingModel):
    """A subclass declares its `Settings`, and writes its forward pass in `build`."""

    graph_names: ClassVar[tuple[str, ...]] = ("decoder",)
    optional_graph_names = ("prompt",)
    generation_keys = ("draft_model", "prefix_cache_mb")

    def build(self, g: Builder, tokens: Value) -> Value:
        """The forward pass, from token ids to the result of `g.head`."""
        raise NotImplementedError

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def decoder(role: Role, graph: Graph, weights: Weights, target: Target) -> None:
            batch = DecoderBatch(graph)
            output_logits(self.build(Builder(batch, weights, target).at(role=role), batch.tokens))

        plain, by_rows = (functools.partial(decoder, role) for role in (Role.PLAIN, Role.COMPUTE_BOUND))
        if (self.precision, self.device) != ("int8", "cpu"):
            return {"decoder": plain}
        size = sum((self._folder / name).stat().st_size for name in self.weight_files(self.repository))
        return {"decoder": plain, "prompt": by_rows} if size < SMALL_CHECKPOINT else {"decoder": by_rows}

    def _new_decoder(self) -> GraphDecoder:
        return GraphDecoder(self.sessions["decoder"], self.sessions.get("prompt"))
