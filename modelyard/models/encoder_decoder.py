"""The base of models whose decoder attends to an encoded text."""

import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from modelyard.errors import ModelError
from modelyard.graphs import Builder, Role, Value
from modelyard.graphs.batch import DecoderBatch, EncoderBatch
from modelyard.graphs.graph import Graph
from modelyard.graphs.precision import Target
from modelyard.models.cross_decoder import CrossDecoder
from modelyard.models.generating import GeneratingModel, output_logits
from modelyard.models.graph_encoder import run_encoder
from modelyard.models.graph_model import ExportOptions, GraphRecipe
from modelyard.models.weights import Weights
from modelyard.runtime.buffers import Buffer
from modelyard.runtime.session import Session


class EncoderDecoderModel(GeneratingModel):
    """A subclass declares its `Settings`, and writes its forward pass in `encode`, `memory` and `decode`."""

    graph_names: ClassVar[tuple[str, ...]] = ("encoder", "decoder")
    generation_keys = ("draft_model",)

    def encode(self, g: Builder, tokens: Value) -> Value:
        """From the source's token ids to the encoder's last hidden states."""
        raise NotImplementedError

    def memory(self, g: Builder, encoded: Value) -> Value:
        """The keys and then the values of each cross-attention layer, side by side. They are computed once."""
        raise NotImplementedError

    def decode(self, g: Builder, tokens: Value) -> Value:
        """From the decoder's token ids to the result of `g.head`."""
        raise NotImplementedError

    @property
    def max_input_tokens(self) -> int:
        """The longest source that the encoder can run."""
        return self.max_positions

    @property
    def start_token(self) -> int:
        for key in ("decoder_start_token_id", "bos_token_id"):
            for settings in (self.generation_config, self.checkpoint_config):
                if isinstance(token := settings.get(key), int):
                    return token
        raise ModelError(f"{self.model_dir} has no decoder_start_token_id in its config.json.")

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def encoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = EncoderBatch(graph)
            g = Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND)
            batch.output("cross_states", self.memory(g, self.encode(g, batch.tokens)))

        def decoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = DecoderBatch(graph)
            output_logits(self.decode(Builder(batch, weights, target), batch.tokens))

        return {"encoder": encoder, "decoder": decoder}

    def _new_decoder(self) -> CrossDecoder:
        return CrossDecoder(self.sessions["decoder"], functools.partial(_fill, self.sessions["encoder"]))


def _fill(encoder: Session, cross: Buffer, sources: Mapping[int, Sequence[int]]) -> None:
    tensors, _, heads, capacity, head_size = cross.shape
    for row, states in zip(sources, run_encoder(encoder, list(sources.values())), strict=True):
        padded = np.zeros((tensors, heads, capacity, head_size), states.dtype)
        padded[:, :, : len(states)] = states.reshape(len(states), tensors, heads, head_size).transpose(1, 2, 0, 3)
        cross.write_row(row, padded)
