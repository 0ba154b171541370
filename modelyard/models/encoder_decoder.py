"""The base of models whose decoder attends to an encoded text."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from modelyard.graphs import Builder, Role, Value
from modelyard.graphs.batch import EncoderBatch, decoder_batch
from modelyard.graphs.graph import Array, Graph
from modelyard.graphs.precision import Target
from modelyard.models.backends.onnx.cross_decoder import CrossDecoder
from modelyard.models.backends.onnx.graph_encoder import run_encoder
from modelyard.models.backends.onnx.graph_generator import GraphGenerator, output_logits
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphRecipe
from modelyard.models.backends.onnx.paged_decoder import PagedDecoder
from modelyard.models.protocols import Seq2Seq
from modelyard.models.weights import Weights
from modelyard.runtime.buffers import Buffer
from modelyard.runtime.session import Session


class EncoderDecoderModel(Seq2Seq, GraphGenerator):
    """A subclass declares its `Settings`, and writes its forward pass in `encode`, `memory` and `decode`."""

    graph_names: ClassVar[tuple[str, ...]] = ("encoder", "decoder")
    generation_keys = ("attention_cache_mb", "draft_model")

    def encode(self, g: Builder, tokens: Value) -> Value:
        """From the source's token ids to the encoder's last hidden states."""
        raise NotImplementedError

    def memory(self, g: Builder, encoded: Value) -> Value:
        """The keys and then the values of each cross-attention layer, side by side. They are computed once."""
        raise NotImplementedError

    def decode(self, g: Builder, tokens: Value) -> Value:
        """From the decoder's token ids to the result of `g.head`."""
        raise NotImplementedError

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def encoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = EncoderBatch(graph)
            g = Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND)
            batch.output("cross_states", self.memory(g, self.encode(g, batch.tokens)))

        def decoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = decoder_batch(graph, target)
            output_logits(self.decode(Builder(batch, weights, target), batch.tokens))

        return {"encoder": encoder, "decoder": decoder}

    def new_decoder(self) -> CrossDecoder | PagedDecoder:
        encoder, decoder = self._session("encoder"), self._session("decoder")
        if self.kernels == "portable":
            return CrossDecoder(decoder, self._budget, functools.partial(_fill, encoder))
        heads, size, dtype = decoder.metadata["cross_heads"].split()
        return PagedDecoder(decoder, self._budget, functools.partial(_encode, encoder, int(heads), int(size), dtype))


def _encode(
    encoder: Session, heads: int, size: int, dtype: DTypeLike, sources: Sequence[Sequence[int]]
) -> Iterator[Array]:
    """For each source: [keys and values of each layer, heads, tokens, size]."""
    for outputs in run_encoder(encoder, [{"input_ids": source} for source in sources], ["cross_states"]):
        states = outputs["cross_states"]
        yield states.astype(dtype, copy=False).reshape(len(states), -1, heads, size).transpose(1, 2, 0, 3)


def _fill(encoder: Session, cross: Buffer, sources: Mapping[int, Sequence[int]]) -> None:
    _, _, heads, capacity, size = cross.shape
    for row, states in zip(sources, _encode(encoder, heads, size, cross.dtype, list(sources.values())), strict=True):
        cross.write_row(row, np.pad(states, [(0, 0), (0, 0), (0, capacity - states.shape[2]), (0, 0)]))
