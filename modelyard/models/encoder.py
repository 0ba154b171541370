"""The base of text encoders."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from modelyard.graphs import Builder, Role, Value
from modelyard.graphs.batch import EncoderBatch
from modelyard.graphs.graph import Array, Graph
from modelyard.graphs.precision import Target
from modelyard.hub import Repository
from modelyard.models.backends.onnx.graph_encoder import run_encoder
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphModel, GraphRecipe
from modelyard.models.sentence_head import sentence_files
from modelyard.models.weights import Weights


class EncoderExportOptions(ExportOptions):
    external_data: bool | None = None
    int32_inputs: bool = False


class EncoderModel(GraphModel):
    """A subclass declares its `Settings`, and writes its forward pass in `encode`."""

    ExportOptions = EncoderExportOptions
    graph_names: ClassVar[tuple[str, ...]] = ("encoder",)

    def encode(self, g: Builder, tokens: Value) -> Value:
        """The forward pass, from token ids to the last hidden states."""
        raise NotImplementedError

    @property
    def max_input_tokens(self) -> int:
        """The longest input that the graph can run."""
        return int(self.settings.max_position_embeddings)

    @property
    def vocabulary_size(self) -> int:
        return int(self.checkpoint_config["vocab_size"])

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        return [*super().side_files(repository), *sentence_files(repository)]

    def forward(self, rows: Sequence[Sequence[int]]) -> list[Array]:
        """For each list of token ids, its last hidden states: [tokens, hidden]."""
        return run_encoder(self.sessions["encoder"], rows)

    def recipes(self, options: EncoderExportOptions) -> Mapping[str, GraphRecipe]:
        def encoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = EncoderBatch(graph, np.int32 if options.int32_inputs else np.int64)
            g = Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND)
            batch.output("hidden_states", self.encode(g, batch.tokens).cast(np.float32))

        return {"encoder": encoder}
