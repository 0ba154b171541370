"""The bases of image architectures. One forward pass serves both tasks, with one of the two heads before it."""

import fnmatch
from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np

from modelyard.errors import InputError, ModelError
from modelyard.graphs import Builder, Role, Value
from modelyard.graphs.batch import FrameBatch
from modelyard.graphs.graph import Array, Graph, Shape
from modelyard.graphs.precision import Target
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphModel, GraphRecipe, Settings
from modelyard.models.image_protocols import ImageClassifier, ImageEncoder, ImageModel, is_classifier
from modelyard.models.weights import Weights
from modelyard.tasks import Tasks


class ImageModelSettings(Settings):
    architectures: list[str] | None = None  # it decides whether a head may be left out
    num_channels: Literal[3] = 3


class ImageBackbone(ImageModel, GraphModel):
    """A subclass declares its `Settings`, and writes `encode` and `pool`."""

    classifier_name: ClassVar[str] = "classifier"

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The height and width that the graph takes. None for any."""
        return None

    @property
    def token_count(self) -> int:
        """How many of an image's rows attend to each other."""
        return 1

    def encode(self, g: Builder, pixels: Value) -> Value:
        """The forward pass, from [images, 3, height, width] to the last hidden states."""
        raise NotImplementedError

    def pool(self, g: Builder, hidden_states: Value) -> Value:
        """One vector for each image, as transformers' `pooler_output`."""
        raise NotImplementedError

    def summarise(self, g: Builder, pixels: Value) -> Value:
        """The vector that the classifier reads."""
        return self.pool(g, self.encode(g, pixels))

    def by_image(self, hidden_states: Value) -> tuple[Value, Shape]:
        """The hidden states with a leading axis of images, and the rest of their shape."""
        return hidden_states, [hidden_states.width or "channels", "rows", "columns"]

    def check_target(self, target: Target) -> None:
        """Refuse a precision or a kind of graph that the architecture cannot have."""

    def run_images(self, pixel_values: Array) -> Mapping[str, Array]:
        shape = pixel_values.shape[1:]
        if shape != (3, *(self.input_size or shape[-2:])):
            raise InputError(
                f"{type(self).__name__} takes pixel values of {[3, *(self.input_size or ('height', 'width'))]}, and "
                f"these are {list(shape)}. Check that preprocessor_config.json matches config.json."
            )
        outputs = self._session(self.graph_names[0]).run({"pixel_values": pixel_values}, self.output_names)
        return dict(zip(self.output_names, outputs, strict=True))

    def _begin(self, graph: Graph, weights: Weights, target: Target) -> tuple[Builder, Value]:
        self.check_target(target)
        pixels = graph.input("pixel_values", np.float32, ["batch", 3, *(self.input_size or ("height", "width"))])
        g = Builder(FrameBatch(graph, self.token_count), weights, target).at(role=Role.COMPUTE_BOUND)
        return g, pixels.cast(target.dtype())


class ImageFeatures(ImageEncoder, ImageBackbone):
    graph_names: ClassVar[tuple[str, ...]] = ("encoder",)

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def encoder(graph: Graph, weights: Weights, target: Target) -> None:
            g, pixels = self._begin(graph, weights, target)
            x = self.encode(g, pixels)
            pooled, (states, shape) = self.pool(g, x), self.by_image(x)
            graph.output("hidden_states", states.cast(np.float32), ["batch", *shape])
            graph.output("pooled", pooled.cast(np.float32), ["batch", pooled.width or "width"])
            if is_classifier(self.checkpoint_config, ()):  # the user is warned of this head. Any other is an error
                weights.unread.difference_update(fnmatch.filter(weights, f"{self.classifier_name}.*"))

        return {"encoder": encoder}


class ImageHead(ImageClassifier, ImageBackbone):
    graph_names: ClassVar[tuple[str, ...]] = ("classifier",)

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        def classifier(graph: Graph, weights: Weights, target: Target) -> None:
            g, pixels = self._begin(graph, weights, target)
            if not g.has(f"{self.classifier_name}.weight"):
                raise ModelError(
                    f"{self.repository.source} has no classification head. Use {Tasks.image_feature_extraction}, "
                    "or a checkpoint that was trained to classify."
                )
            logits = g.at(role=Role.SENSITIVE).linear(self.summarise(g, pixels), self.classifier_name, bias=True)
            graph.output("logits", logits.cast(np.float32), ["batch", logits.width or "labels"])

        return {"classifier": classifier}
