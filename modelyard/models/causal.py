"""The base of decoder-only language models."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from modelyard.graphs import Builder, Role, Value
from modelyard.graphs.batch import decoder_batch
from modelyard.graphs.graph import Graph
from modelyard.graphs.precision import Target
from modelyard.hub import Repository
from modelyard.models.backends.onnx.graph_decoder import GraphDecoder
from modelyard.models.backends.onnx.graph_generator import GraphGenerator, output_logits
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphRecipe
from modelyard.models.backends.onnx.paged_decoder import PagedDecoder
from modelyard.models.backends.onnx.state_decoder import StateDecoder
from modelyard.models.weights import Weights
from modelyard.runtime.session import Session

# In bytes. A portable graph's integer rows take more nodes than its blocks do, which only a small model feels.
SMALL_CHECKPOINT = 10**9


class CausalModel(GraphGenerator):
    """A subclass declares its `Settings`, and writes its forward pass in `build`."""

    graph_names: ClassVar[tuple[str, ...]] = ("decoder",)
    unused_graph_names = ("prompt",)
    generation_keys = ("attention_cache_mb", "draft_model", "prefix_cache_mb")

    def build(self, g: Builder, tokens: Value) -> Value:
        """The forward pass, from token ids to the result of `g.head`."""
        raise NotImplementedError

    def hidden_states(self, g: Builder, tokens: Value) -> Value:
        """The forward pass up to the head. Only `register_embedder` needs it."""
        raise NotImplementedError

    @classmethod
    def without_graphs(cls, settings: Any) -> Self:
        """An instance that can only write its forward pass."""
        made = object.__new__(cls)
        made.settings = settings
        return made

    @classmethod
    def read_config(cls, repository: Repository) -> dict[str, Any]:
        """Of a multimodal checkpoint, the text model is what runs. The whole model's end tokens and tie hold for it."""
        config = super().read_config(repository)
        if not isinstance(text := config.get("text_config"), dict):
            return config
        return config | text | {key: config[key] for key in ("eos_token_id", "tie_word_embeddings") if config.get(key)}

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def decoder(graph: Graph, weights: Weights, target: Target) -> None:
            size = sum((self._folder / name).stat().st_size for name in self.weight_files(self.repository))
            by_rows = target == Target("int8", "cpu", "portable") and size >= SMALL_CHECKPOINT
            batch = decoder_batch(graph, target)
            g = Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND if by_rows else Role.PLAIN)
            output_logits(self.build(g, batch.tokens))

        return {"decoder": decoder}

    def new_decoder(self) -> GraphDecoder | PagedDecoder:
        return decoder_for(self._session("decoder"), self._budget)


def decoder_for(session: Session, budget: int) -> GraphDecoder | PagedDecoder:
    """A graph's inputs show what keeps its caches."""
    if "positions" in session.inputs:
        return PagedDecoder(session, budget)
    return (StateDecoder if "state.0" in session.inputs else GraphDecoder)(session, budget)
