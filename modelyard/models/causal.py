"""The base of decoder-only language models."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from modelyard.errors import InputError
from modelyard.files import read_settings
from modelyard.generation import Engine, Feed, GenerationOptions
from modelyard.generation.decoder import Logits
from modelyard.graphs import Builder, Value
from modelyard.graphs.batch import DecoderBatch
from modelyard.graphs.graph import Graph
from modelyard.graphs.precision import Target
from modelyard.models.graph_decoder import GraphDecoder
from modelyard.models.graph_model import GraphModel, GraphRecipe
from modelyard.models.lookup import CONFIG_NAME
from modelyard.models.weights import Weights

GENERATION_CONFIG_NAME = "generation_config.json"


class CausalModel(GraphModel):
    """A subclass declares its `Settings` and `max_positions`, and writes its forward pass in `build`."""

    graph_names: ClassVar[tuple[str, ...]] = ("decoder",)
    side_files: ClassVar[tuple[str, ...]] = (CONFIG_NAME, GENERATION_CONFIG_NAME)
    fp32_on_cuda = False

    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device=device, **options)
        # Older checkpoints keep their generation settings in config.json.
        path = self._folder / GENERATION_CONFIG_NAME
        self.generation_config = read_settings(path, optional=True) or self.checkpoint_config
        origin = path if path.exists() else self._folder / CONFIG_NAME
        self.generation_defaults = GenerationOptions.of_checkpoint(self.generation_config, str(origin))
        self.vocabulary_size: int = self.sessions["decoder"].outputs["logits"].shape[-1]
        self.engine = Engine(GraphDecoder(self.sessions["decoder"]))

    @property
    def max_positions(self) -> int:
        """The longest sequence that the model takes, prompt and continuation together."""
        return int(self.settings.max_position_embeddings)

    def build(self, g: Builder, tokens: Value) -> Value:
        """The forward pass, from token ids to the result of `g.head`."""
        raise NotImplementedError

    def recipes(self) -> Mapping[str, GraphRecipe]:
        return {"decoder": self._decoder_graph}

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token of one sequence: [tokens, vocabulary]."""
        if not 0 < len(token_ids) <= self.max_positions:
            raise InputError(f"There are {len(token_ids):,} tokens, and the model takes 1 to {self.max_positions:,}.")
        decoder = GraphDecoder(self.sessions["decoder"])
        return decoder.step([Feed(decoder.open([None])[0], token_ids, len(token_ids))])

    def close(self) -> None:
        self.engine.close()
        super().close()

    def _decoder_graph(self, graph: Graph, weights: Weights, target: Target) -> None:
        batch = DecoderBatch(graph)
        logits = self.build(Builder(batch, weights, target), batch.tokens)
        graph.output("logits", logits.cast(np.float32), ["wanted", logits.width or "vocabulary"])
