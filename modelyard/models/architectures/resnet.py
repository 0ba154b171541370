"""ResNet, with basic or bottleneck blocks. Values are [images, channels, rows, columns]; `width` counts channels."""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from modelyard.errors import ConfigError, ModelError
from modelyard.graphs import Activation, Builder, Value
from modelyard.graphs.native.operators import NotNativeError
from modelyard.graphs.precision import Target
from modelyard.models.image_encoder import ImageBackbone, ImageFeatures, ImageHead, ImageModelSettings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

_EPSILON = 1e-5


class ResNetSettings(ImageModelSettings):
    depths: tuple[PositiveInt, ...] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Activation = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False


class ResNet(ImageBackbone):
    Settings = ResNetSettings
    settings: ResNetSettings
    weights_prefix = "resnet."
    unused_weights = ("*.num_batches_tracked",)
    classifier_name = "classifier.1"
    # The optimiser gives convolutions a blocked layout that suits the processor, and joins sums and ReLUs to them.
    session_defaults = {"graph_optimization_level": "ORT_ENABLE_ALL"}

    @property
    def images_per_run(self) -> int:
        return 1 if self.device == "cpu" else super().images_per_run  # on a CPU, more gain nothing

    def check_target(self, target: Target) -> None:
        if target.precision not in ("fp32", "fp16"):
            raise ConfigError(f"ResNet has no convolutions in {target.precision}. Use precision='fp32' or 'fp16'.")
        if target.kernels == "native":
            raise NotNativeError("its convolutions are ONNX Runtime's own")

    def convolve(self, g: Builder, x: Value, stride: int = 1) -> Value:
        """A convolution, with the batch norm that follows it folded in."""
        weight = g.weight("convolution.weight").astype(np.float32)
        gain, shift, mean, variance = (
            g.weight(f"normalization.{name}").astype(np.float32)
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        if weight.shape[:2] != (len(gain), x.width or 3):
            raise ModelError(f"A convolution of {list(weight.shape)} in {self.model_dir} does not fit its neighbours.")
        gain = gain / np.sqrt(variance + _EPSILON)
        folded = g.constant(weight * gain[:, None, None, None], "weight"), g.constant(shift - mean * gain, "bias")
        return g.op("Conv", x, *folded, width=len(weight), strides=[stride] * 2, pads=[weight.shape[-1] // 2] * 4)

    def block(self, g: Builder, x: Value, stride: int) -> Value:
        s = self.settings
        if s.layer_type == "basic":
            strides = [stride, 1]
        else:
            strides = [stride, 1, 1] if s.downsample_in_bottleneck else [1, stride, 1]
        y = x
        for layer, step in enumerate(strides):
            # transformers gives the inner layers ReLU, whatever hidden_act says.
            y = self.convolve(g.at(f"layer.{layer}"), g.activation(y, "relu") if layer else y, step)
        if stride > 1 or y.width != x.width:
            x = self.convolve(g.at("shortcut"), x, stride)
        return g.activation(y + x, s.hidden_act)

    def encode(self, g: Builder, pixels: Value) -> Value:
        s = self.settings
        x = g.activation(self.convolve(g.at("embedder.embedder"), pixels, stride=2), s.hidden_act)
        x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, depth in enumerate(s.depths):
            for layer in range(depth):
                halves = layer == 0 and (stage > 0 or s.downsample_in_first_stage)
                x = self.block(g.at(f"encoder.stages.{stage}.layers.{layer}"), x, stride=2 if halves else 1)
        return x

    def pool(self, g: Builder, hidden_states: Value) -> Value:
        return g.op("Flatten", g.op("GlobalAveragePool", hidden_states))


@MODELS.register_module(Tasks.image_feature_extraction, module_name="resnet")
class ResNetEncoder(ImageFeatures, ResNet):
    pass


@MODELS.register_module(Tasks.image_classification, module_name="resnet")
class ResNetClassifier(ImageHead, ResNet):
    pass
