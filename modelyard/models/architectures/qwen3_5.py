"""Qwen3.5's text model: the gated delta rule in most layers, and gated attention in the rest."""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from modelyard.errors import ModelError
from modelyard.graphs import Builder, DeltaHeads, Linear, Role, Value
from modelyard.models.architectures.llama import TEXT_PART, Llama, LlamaSettings, Off
from modelyard.models.rope import PartialRope
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class TextRope(PartialRope):
    """These share the features out among time, height and width. In a text, all three are the token's position."""

    mrope_section: list[int] = []
    mrope_interleaved: bool = True


class Qwen35Settings(LlamaSettings):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32_768
    mlp_bias: Off = False
    rope_parameters: TextRope
    linear_num_key_heads: PositiveInt = 16
    linear_key_head_dim: PositiveInt = 128
    linear_num_value_heads: PositiveInt = 32
    linear_value_head_dim: PositiveInt = 128
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: PositiveInt = 4

    rope_defaults = {"partial_rotary_factor": 0.25}

    @property
    def delta_heads(self) -> DeltaHeads:
        keys = self.linear_num_key_heads, self.linear_key_head_dim
        return DeltaHeads(*keys, self.linear_num_value_heads, self.linear_value_head_dim)

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0


@MODELS.register_module(Tasks.text_generation, module_name="qwen3_5")
@MODELS.register_module(Tasks.text_generation, module_name="qwen3_5_text")
class Qwen35(Llama):
    Settings = Qwen35Settings
    settings: Qwen35Settings
    weights_prefix = TEXT_PART
    unused_weights = ("visual.*", "mtp.*")  # the second guesses tokens further ahead

    def norm(self, g: Builder, x: Value, name: str, head_size: int | None = None) -> Value:
        return g.rms_norm(x, name, self.settings.rms_norm_eps, head_size=head_size, offset=1)

    def attention(self, g: Builder, x: Value, layer: int) -> Value:
        """`q_proj` has each head's query, and then that head's gate."""
        heads, bias, sensitive = self.settings.heads, self.settings.attention_bias, g.at(role=Role.SENSITIVE)
        rows = np.arange(2 * heads.widths[0]).reshape(heads.count, 2, -1)
        arrays = [g.weight(f"q_proj.{kind}") for kind in ("weight", "bias")[: 1 + bias]]
        if any(len(array) != rows.size for array in arrays):
            raise ModelError(f"q_proj has {len(arrays[0])} features where config.json implies {rows.size}.")
        queries, gates = (Linear("q_proj", *(array[rows[:, half].ravel()] for array in arrays)) for half in (0, 1))
        qkv = self.normed_heads(g, sensitive.linear(x, queries, "k_proj", "v_proj", bias=bias))
        gate = g.op("Sigmoid", g.linear(x, gates))
        return g.linear(g.attention(*qkv, **self.scoring(layer)) * gate, "o_proj", bias=bias)

    def linear_attention(self, g: Builder, x: Value) -> Value:
        s, heads = self.settings, self.settings.delta_heads
        qkv = g.activation(
            g.causal_convolution(g.at(role=Role.SENSITIVE).linear(x, "in_proj_qkv"), "conv1d"), s.hidden_act
        )
        both = g.at(role=Role.UNQUANTISED).linear(x, "in_proj_a", "in_proj_b")
        decays, strengths = g.split(both, [heads.value_count] * 2)
        read = g.rms_norm(
            g.delta_rule(qkv, decays, strengths, heads), "norm", s.rms_norm_eps, head_size=heads.value_size
        )
        return g.linear(read * g.activation(g.linear(x, "in_proj_z"), "silu"), "out_proj")

    def block(self, g: Builder, x: Value, layer: int) -> Value:
        if self.settings.attends(layer):
            return super().block(g, x, layer)
        x = x + self.linear_attention(g.at("linear_attn"), self.norm(g, x, "input_layernorm"))
        return x + self.feed_forward(g, self.norm(g, x, "post_attention_layernorm"), layer)
