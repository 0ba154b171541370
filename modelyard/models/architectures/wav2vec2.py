"""wav2vec2 with a CTC head: the base form, and the pre-norm form of the LV-60 and XLS-R checkpoints.

Its convolutions hold 6.5 MB for each second of audio. So they are a graph of their own, which runs on a few seconds at
a time. They are written as products over neighbouring rows, which lets them use the same kernels as any other layer.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import PositiveFloat, PositiveInt, model_validator

from modelyard.errors import ModelError
from modelyard.graphs import Activation, Builder, Heads, Linear, Role, Value
from modelyard.graphs.batch import SingleBatch
from modelyard.graphs.graph import Array, Graph
from modelyard.graphs.precision import Target
from modelyard.models import CtcModel, GraphModel, Settings
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphRecipe
from modelyard.models.protocols import check_finite
from modelyard.models.weights import Weights
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

_EPSILON = 1e-5  # of the convolutions' norms
_FRAMES_AT_ONCE = 100


class Wav2Vec2Settings(Settings):
    vocab_size: PositiveInt = 32
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    do_stable_layer_norm: bool = False
    conv_kernel: tuple[PositiveInt, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_stride: tuple[PositiveInt, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    feat_extract_norm: Literal["group", "layer"] = "group"
    feat_extract_activation: Activation = "gelu"
    num_conv_pos_embedding_groups: PositiveInt = 16
    add_adapter: Literal[False] = False
    adapter_attn_dim: None = None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if not 0 < len(self.conv_kernel) == len(self.conv_stride):
            raise ValueError("conv_kernel and conv_stride need one entry for each convolution")
        return self


@MODELS.register_module(Tasks.auto_speech_recognition, module_name="wav2vec2")
class Wav2Vec2(CtcModel, GraphModel):
    Settings = Wav2Vec2Settings
    settings: Wav2Vec2Settings
    weights_prefix = "wav2vec2."
    unused_weights = ("masked_spec_embed",)
    graph_names: ClassVar[tuple[str, ...]] = ("features", "encoder")

    @property
    def frame_step(self) -> int:
        return math.prod(self.settings.conv_stride)

    @property
    def frame_size(self) -> int:
        s = self.settings
        return 1 + sum((size - 1) * math.prod(s.conv_stride[:layer]) for layer, size in enumerate(s.conv_kernel))

    def neighbours(self, g: Builder, x: Value, size: int, stride: int) -> Value:
        """The rows that each step of a convolution sees, side by side."""
        graph = x.graph
        rows = graph.op("Squeeze", graph.op("Shape", x, dtype=np.int64, end=1))
        starts = graph.op("Range", graph.ints(0), rows + (1 - size), graph.ints(stride))
        places = graph.op("Add", graph.op("Unsqueeze", starts, graph.ints([1])), graph.ints(range(size)))
        return g.op("Flatten", g.op("Gather", x, places), width=size * (x.width or 1))

    def convolve_and_standardise(self, g: Builder, patches: Value, weight: Array) -> Value:
        """The first layer of the base form, which normalises each channel over the whole clip.

        A channel is linear in the patches, so its mean and variance follow from theirs, and go into the weights.
        """
        graph, (size, width) = patches.graph, weight.T.shape
        mean, covariance = graph.input("mean", np.float64, [size]), graph.input("covariance", np.float64, [size, size])
        filters, gain, shift = (
            graph.constant(each.astype(np.float64))
            for each in (weight.T, g.weight("layer_norm.weight"), g.weight("layer_norm.bias"))
        )
        variance = g.op("ReduceSum", graph.op("MatMul", covariance, filters) * filters, graph.ints([0]), keepdims=0)
        filters = filters * g.op("Div", gain, g.op("Sqrt", variance + _EPSILON))
        bias = g.op("Sub", shift, g.op("MatMul", mean, filters))
        return g.op("Gemm", patches, filters.cast(patches.dtype), bias.cast(patches.dtype), width=width)

    def extract(self, g: Builder, x: Value) -> Value:
        s = self.settings
        for layer, (size, stride) in enumerate(zip(s.conv_kernel, s.conv_stride, strict=True)):
            inner = g.at(f"feature_extractor.conv_layers.{layer}", Role.PLAIN if layer else Role.UNQUANTISED)
            weight, bias = inner.weight("conv.weight"), inner.weight("conv.bias") if s.conv_bias else None
            if weight.shape[1:] != (x.width or 1, size):
                raise ModelError(f"Convolution {layer} in {self.model_dir} does not match config.json.")
            x, weight = self.neighbours(inner, x, size, stride), weight.transpose(0, 2, 1).reshape(len(weight), -1)
            if s.feat_extract_norm == "group" and not layer:
                x = self.convolve_and_standardise(inner, x, weight)
            else:
                x = inner.linear(x, Linear("conv", weight, bias))
            if s.feat_extract_norm == "layer":
                x = inner.layer_norm(x, "layer_norm", _EPSILON)
            x = inner.activation(x, s.feat_extract_activation)
        x = g.layer_norm(x, "feature_projection.layer_norm", s.layer_norm_eps)
        return g.linear(x, "feature_projection.projection", bias=True)

    def positions(self, g: Builder, x: Value) -> Value:
        """A wide convolution in groups of channels. Its weights are stored as lengths and directions."""
        s, axis = self.settings, x.graph.ints([0])
        names = (
            ("weight_g", "weight_v") if g.has("weight_g") else (f"parametrizations.weight.original{n}" for n in "01")
        )
        length, direction = (g.weight(name).astype(np.float64) for name in names)
        weight, size = length * direction / np.linalg.norm(direction, axis=(0, 1)), direction.shape[-1]
        y = g.op("Unsqueeze", g.op("Transpose", x), axis)
        layout = {"group": s.num_conv_pos_embedding_groups, "pads": [size // 2, (size - 1) // 2]}
        y = g.op("Conv", y, g.constant(weight, "weight"), g.constant(g.weight("bias"), "bias"), **layout)
        return g.activation(g.op("Transpose", g.op("Squeeze", y, axis)), s.feat_extract_activation)

    def attend(self, g: Builder, x: Value) -> Value:
        s = self.settings
        heads = Heads(s.num_attention_heads, s.hidden_size // s.num_attention_heads)
        x = g.attention(g.linear(x, "q_proj", "k_proj", "v_proj", bias=True), heads=heads)
        return g.linear(x, "out_proj", bias=True)

    def mlp(self, g: Builder, x: Value) -> Value:
        x = g.activation(g.linear(x, "intermediate_dense", bias=True), self.settings.hidden_act)
        return g.linear(x, "output_dense", bias=True)

    def block(self, g: Builder, x: Value) -> Value:
        s = self.settings
        for part, name, norm in (
            (self.attend, "attention", "layer_norm"),
            (self.mlp, "feed_forward", "final_layer_norm"),
        ):
            if s.do_stable_layer_norm:
                x = x + part(g.at(name), g.layer_norm(x, norm, s.layer_norm_eps))
            else:
                x = g.layer_norm(x + part(g.at(name), x), norm, s.layer_norm_eps)
        return x

    def encode(self, g: Builder, x: Value) -> Value:
        s = self.settings
        x = x + self.positions(g.at("pos_conv_embed.conv"), x)
        if not s.do_stable_layer_norm:
            x = g.layer_norm(x, "layer_norm", s.layer_norm_eps)
        for layer in range(s.num_hidden_layers):
            x = self.block(g.at(f"layers.{layer}"), x)
        return g.layer_norm(x, "layer_norm", s.layer_norm_eps) if s.do_stable_layer_norm else x

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        width = self.settings.hidden_size

        def features(graph: Graph, weights: Weights, target: Target) -> None:
            g = Builder(SingleBatch(graph), weights, target).at(role=Role.COMPUTE_BOUND)
            samples = graph.input("input_values", np.float32, ["samples"])
            graph.output("features", self.extract(g, samples.cast(target.dtype())), ["frames", width])

        def encoder(graph: Graph, weights: Weights, target: Target) -> None:
            g = Builder(SingleBatch(graph), weights, target).at(role=Role.COMPUTE_BOUND)
            x = graph.input("features", target.dtype(), ["frames", width])
            x.width = width
            logits = g.at(role=Role.UNQUANTISED).linear(self.encode(g.at("encoder"), x), "lm_head", bias=True)
            graph.output("logits", logits.cast(np.float32), ["frames", logits.width or "labels"])

        return {"features": features, "encoder": encoder}

    def frame_logits(self, samples: Array) -> Array:
        s, step, size = self.settings, self.frame_step, self.frame_size
        feeds = _moments(samples, s.conv_kernel[0], s.conv_stride[0]) if s.feat_extract_norm == "group" else {}
        starts, span = range(0, len(samples) - size + 1, _FRAMES_AT_ONCE * step), (_FRAMES_AT_ONCE - 1) * step + size
        parts = [self._session("features").run({"input_values": samples[at : at + span], **feeds})[0] for at in starts]
        (logits,) = self._session("encoder").run({"features": np.concatenate(parts)})
        check_finite(logits)
        return logits


def _moments(samples: Array, size: int, stride: int) -> dict[str, Array]:
    """Of the patches that the first convolution sees. A matrix product would wake NumPy's threads, which then spin."""
    patches = np.ascontiguousarray(sliding_window_view(samples, size)[::stride].T, np.float64)
    mean = patches.mean(axis=1)
    patches = patches - mean[:, None]
    return {"mean": mean, "covariance": np.einsum("it,jt->ij", patches, patches) / patches.shape[1]}
