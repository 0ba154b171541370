"""Decoder-only models as text encoders, as Qwen3-Embedding is one."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, TypeVar

import numpy as np

from modelyard.generation.decoder import STEP_TOKENS, read_rows
from modelyard.graphs import Builder, Role
from modelyard.graphs.batch import decoder_batch
from modelyard.graphs.graph import Array, Graph
from modelyard.graphs.precision import Target
from modelyard.models.backends.onnx.graph_encoder import runs_of_like_length
from modelyard.models.backends.onnx.graph_generator import output_logits
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphModel, GraphRecipe
from modelyard.models.causal import CausalModel, decoder_for
from modelyard.models.protocols import Row, TextEncoder, check_finite
from modelyard.models.weights import Weights
from modelyard.registry import MODELS
from modelyard.runtime.resources import cache_budget
from modelyard.tasks import Tasks

Architecture = TypeVar("Architecture", bound=type[CausalModel])


class CausalEmbedder(TextEncoder, GraphModel):
    """Its graph is a decoder that gives hidden states for logits. So a long text is read in chunks, as a prompt is."""

    graph_names = ("embedder",)
    fp32_on_cuda = False
    architecture: ClassVar[type[CausalModel]]

    @property
    def max_input_tokens(self) -> int:
        return self.architecture.without_graphs(self.settings).max_positions

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def embedder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = decoder_batch(graph, target)
            g = Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND)
            x = self.architecture.without_graphs(self.settings).hidden_states(g, batch.tokens)
            output_logits(g.op("Gather", x, batch.wanted))

        return {"embedder": embedder}

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        budget = cache_budget(self._device, self._graph_size("embedder"))
        decoder = decoder_for(self._session("embedder"), budget)
        texts = [np.asarray(row["input_ids"]).tolist() for row in rows]
        states: dict[int, Array] = {}
        for run in runs_of_like_length(list(map(len, texts)), STEP_TOKENS):
            found = read_rows(decoder, [texts[index] for index in run], [None] * len(run), STEP_TOKENS)
            states.update(zip(run, found, strict=True))
        for each in states.values():
            check_finite(each)
        return [{"hidden_states": states[index]} for index in range(len(rows))]

    def _authors(self) -> Sequence[type]:
        return [*super()._authors(), *self.architecture.__mro__[:-1]]


def register_embedder(model_type: str) -> Callable[[Architecture], Architecture]:
    """A decorator that lets a decoder serve the embedding tasks too. It must have `hidden_states`."""

    def register(decoder: Architecture) -> Architecture:
        members = {name: getattr(decoder, name) for name in ("__module__", "Settings", "weights_prefix")}
        members |= {"architecture": decoder, "unused_weights": (*decoder.unused_weights, "lm_head.*", "score.*")}
        cls = type(f"{decoder.__name__}Embedder", (CausalEmbedder,), members)
        for task in (Tasks.feature_extraction, Tasks.sentence_embedding):
            MODELS.register_module(task, model_type, cls)
        return decoder

    return register
