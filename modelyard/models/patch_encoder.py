"""The base of vision transformers, whose tokens are a class token and the patches of an image."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, PositiveInt

from modelyard.errors import ModelError
from modelyard.graphs import Activation, Builder, Heads, Linear, Role, Value
from modelyard.graphs.graph import Array, Shape
from modelyard.models.image_encoder import ImageBackbone, ImageModelSettings


def _both_ways(size: Any) -> Any:
    return (size, size) if isinstance(size, int) else size


Pair = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_both_ways)]
"""A height and a width. One number stands for both."""


class PatchSettings(ImageModelSettings):
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    hidden_act: Activation = "gelu"
    image_size: Pair = (224, 224)
    patch_size: Pair = (16, 16)
    qkv_bias: bool = True


class PatchEncoder(ImageBackbone):
    """Values are [images x tokens, width]."""

    @property
    def input_size(self) -> tuple[int, int]:
        size: tuple[int, int] = self.settings.image_size
        return size

    @property
    def grid(self) -> tuple[int, int]:
        """How many patches fit down and across."""
        (height, width), patch = self.input_size, self.settings.patch_size
        return height // patch[0], width // patch[1]

    @property
    def token_count(self) -> int:
        return 1 + math.prod(self.grid)

    def embed(self, g: Builder, pixels: Value, positions: Array) -> Value:
        """`positions` are [tokens, width]. Patches do not overlap, so their convolution is one product."""
        (down, across), (height, width), ints = self.grid, self.settings.patch_size, pixels.graph.ints
        weight, bias = (g.weight(f"patch_embeddings.projection.{kind}") for kind in ("weight", "bias"))
        if weight.shape[1:] != (3, height, width) or positions.shape != (self.token_count, len(weight)):
            raise ModelError(f"The embeddings in {self.model_dir} do not match its image_size and patch_size.")

        if self.input_size != (down * height, across * width):
            pixels = g.op("Slice", pixels, ints([0, 0]), ints([down * height, across * width]), ints([2, 3]))
        x = g.op("Reshape", pixels, ints([-1, 3, down, height, across, width]))
        x = g.op("Flatten", g.op("Transpose", x, perm=[0, 2, 4, 1, 3, 5]), axis=3, width=3 * height * width)
        # In 8 bits, a patch's brightness would round its texture away.
        x = g.at(role=Role.UNQUANTISED).linear(x, Linear("patch_embeddings", weight.reshape(len(weight), -1), bias))

        # The class token enters as a row of zeros, to which its embedding is added along with its position.
        x = g.op("Pad", g.op("Reshape", x, ints([-1, down * across, len(weight)])), ints([0, 1, 0, 0, 0, 0]))
        added = positions.astype(np.float32)
        added[0] += g.weight("cls_token").astype(np.float32).ravel()
        return g.op("Flatten", x + g.constant(added, "position_embeddings"), axis=2)

    def attend(self, g: Builder, x: Value) -> Value:
        """Self-attention, without its output layer."""
        s = self.settings
        qkv = g.linear(x, "query", "key", "value", bias=s.qkv_bias)
        return g.attention(qkv, heads=Heads(s.num_attention_heads, s.hidden_size // s.num_attention_heads))

    def class_tokens(self, g: Builder, x: Value) -> Value:
        return g.op("Gather", self.by_image(x)[0], x.graph.ints(0), axis=1)

    def by_image(self, hidden_states: Value) -> tuple[Value, Shape]:
        graph, shape = hidden_states.graph, [self.token_count, hidden_states.width or 0]
        return graph.op("Reshape", hidden_states, graph.ints([-1, *shape]), width=hidden_states.width), shape
