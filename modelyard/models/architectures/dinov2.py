"""DINOv2: a Vision Transformer with scaled branches, whose positions stretch to the size of its input."""

import math
from typing import Any

import numpy as np

from modelyard.config.image_settings import FILES, SETTINGS_NAME, read_image_settings
from modelyard.errors import ModelError
from modelyard.graphs import Builder, Linear, Value
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.models.image_encoder import ImageFeatures, ImageHead
from modelyard.models.patch_encoder import Pair, PatchEncoder, PatchSettings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

_CUBIC = -0.75  # torch's coefficient. Pillow's is -0.5


class Dinov2Settings(PatchSettings):
    input_size: Pair
    patch_size: Pair = (14, 14)
    layer_norm_eps: float = 1e-6
    use_swiglu_ffn: bool = False


class Dinov2(PatchEncoder):
    Settings = Dinov2Settings
    settings: Dinov2Settings
    weights_prefix = "dinov2."
    unused_weights = ("embeddings.mask_token",)

    @classmethod
    def read_config(cls, repository: Repository) -> dict[str, Any]:
        """The graph is built for the size that the preprocessor gives."""
        repository.fetch(FILES)
        settings = read_image_settings(repository.folder)
        if not (size := settings and settings.final_size):
            raise ModelError(
                f"The {SETTINGS_NAME} of {repository.source} does not give every image one known size, "
                "which DINOv2's graph needs. Pass backend='torch'."
            )
        return super().read_config(repository) | {"input_size": size}

    @property
    def input_size(self) -> tuple[int, int]:
        return self.settings.input_size

    def mlp(self, g: Builder, x: Value) -> Value:
        if not self.settings.use_swiglu_ffn:
            x = g.activation(g.linear(x, "mlp.fc1", bias=True), self.settings.hidden_act)
            return g.linear(x, _scaled(g, "mlp.fc2", "layer_scale2"))
        weights, biases = (np.split(g.weight(f"mlp.weights_in.{kind}"), 2) for kind in ("weight", "bias"))
        gate, up = (g.linear(x, Linear("mlp.weights_in", *half)) for half in zip(weights, biases, strict=True))
        return g.linear(g.activation(gate, "silu") * up, _scaled(g, "mlp.weights_out", "layer_scale2"))

    def block(self, g: Builder, x: Value) -> Value:
        epsilon = self.settings.layer_norm_eps
        attended = self.attend(g.at("attention.attention"), g.layer_norm(x, "norm1", epsilon))
        x = x + g.linear(attended, _scaled(g, "attention.output.dense", "layer_scale1"))
        return x + self.mlp(g, g.layer_norm(x, "norm2", epsilon))

    def encode(self, g: Builder, pixels: Value) -> Value:
        s, e = self.settings, g.at("embeddings")
        x = self.embed(e, pixels, _stretched(e.weight("position_embeddings")[0].astype(np.float32), *self.grid))
        for layer in range(s.num_hidden_layers):
            x = self.block(g.at(f"encoder.layer.{layer}"), x)
        return g.layer_norm(x, "layernorm", s.layer_norm_eps)

    def pool(self, g: Builder, hidden_states: Value) -> Value:
        return self.class_tokens(g, hidden_states)

    def summarise(self, g: Builder, pixels: Value) -> Value:
        """The class token, beside the mean of the patches."""
        x, ints = self.encode(g, pixels), pixels.graph.ints
        patches = g.op("Slice", self.by_image(x)[0], ints([1]), ints([self.token_count]), ints([1]))
        sums = g.op("CumSum", patches.cast(np.float32), ints(1))  # ReduceMean adds in an order that the batch changes
        mean = (g.op("Gather", sums, ints(-1), axis=1) * (1 / math.prod(self.grid))).cast(x.dtype)
        return g.op("Concat", self.class_tokens(g, x), mean, axis=1, width=2 * self.settings.hidden_size)


@MODELS.register_module(Tasks.image_feature_extraction, module_name="dinov2")
class Dinov2Encoder(ImageFeatures, Dinov2):
    pass


@MODELS.register_module(Tasks.image_classification, module_name="dinov2")
class Dinov2Classifier(ImageHead, Dinov2):
    pass


def _scaled(g: Builder, name: str, scale: str) -> Linear:
    """A linear layer, with the layer scale that follows it folded in."""
    factors = g.weight(f"{scale}.lambda1").astype(np.float32)
    return Linear(name, g.weight(f"{name}.weight") * factors[:, None], g.weight(f"{name}.bias") * factors)


def _stretched(positions: Array, down: int, across: int) -> Array:
    side = math.isqrt(len(positions) - 1)
    if side * side != len(positions) - 1:
        raise ModelError(f"DINOv2 needs a square of patch positions, and the checkpoint has {len(positions) - 1}.")
    rows = np.tensordot(_bicubic(side, down), positions[1:].reshape(side, side, -1), 1)
    return np.vstack([positions[:1], *(_bicubic(side, across) @ rows)])


def _bicubic(old: int, new: int) -> Array:
    """[new, old]: torch's `interpolate` along one axis, which repeats the edges and does not antialias."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, ((_CUBIC + 2) * d - _CUBIC - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * _CUBIC)
    matrix: Array = np.einsum("nt,nto->no", weights, np.eye(old)[taps.astype(int).clip(0, old - 1)])
    return matrix
