"""The base of text encoders."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from modelyard.errors import ModelError
from modelyard.graphs import Builder, Role, Value
from modelyard.graphs.batch import EncoderBatch
from modelyard.graphs.graph import Array, Graph
from modelyard.graphs.precision import Target
from modelyard.models.backends.onnx.graph_encoder import run_encoder
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphModel, GraphRecipe
from modelyard.models.protocols import Row, TextEncoder
from modelyard.models.weights import Weights


class EncoderExportOptions(ExportOptions):
    external_data: bool | None = None
    int32_inputs: bool = False


class EncoderModel(TextEncoder, GraphModel):
    """A subclass declares its `Settings`, and writes its forward pass in `encode`."""

    ExportOptions = EncoderExportOptions
    graph_names: ClassVar[tuple[str, ...]] = ("encoder",)

    text_outputs: ClassVar[tuple[str, ...]] = ()
    """Those of `output_names` that have a row for each text, or each marked token. The rest have one for each token."""

    def encode(self, g: Builder, tokens: Value) -> Value:
        """The forward pass, from token ids to the last hidden states. `g.input` gives the rest of `input_names`."""
        raise NotImplementedError

    def outputs(self, g: Builder, hidden_states: Value) -> Mapping[str, Value]:
        """Each of `output_names`."""
        return {"hidden_states": hidden_states}

    @property
    def max_input_tokens(self) -> int:
        return int(self.settings.max_position_embeddings)

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        return run_encoder(self._session("encoder"), rows, self.output_names)

    def prepare(self) -> None:
        if (session := self.sessions.get("encoder")) and not session.outputs.keys() >= set(self.output_names):
            raise ModelError(f"{self.model_dir} was exported for another task. Export the source model again.")

    def recipes(self, options: EncoderExportOptions) -> Mapping[str, GraphRecipe]:
        def encoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = EncoderBatch(graph, np.int32 if options.int32_inputs else np.int64, self.input_names[1:])
            g = Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND)
            for name, x in self.outputs(g, self.encode(g, batch.tokens)).items():
                if name in self.text_outputs:
                    graph.output(name, x.cast(np.float32), ["rows", x.width or "width"])
                else:
                    batch.output(name, x.cast(np.float32))

        return {"encoder": encoder}
