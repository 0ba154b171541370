"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from typing import Literal

from pydantic import AliasChoices, Field, PositiveInt

from modelyard.graphs import Builder, Role, Value
from modelyard.models.architectures.llama import Llama, LlamaSettings, Off
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class Lfm2Settings(LlamaSettings):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128_000
    rms_norm_eps: float = Field(1e-5, validation_alias="norm_eps")
    attention_bias: Off = False
    tie_word_embeddings: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    conv_bias: bool = False
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    full_attn_idxs: list[int] | None = None

    rope_defaults = {"rope_theta": 1e6}

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs


@MODELS.register_module(Tasks.text_generation, module_name="lfm2")
class Lfm2(Llama):
    Settings = Lfm2Settings
    settings: Lfm2Settings

    def attention(self, g: Builder, x: Value, layer: int) -> Value:
        qkv = self.normed_heads(g, self.qkv(g.at(role=Role.SENSITIVE), x)[0], ("q_layernorm", "k_layernorm"))
        return g.linear(g.attention(*qkv, **self.scoring(layer)), "out_proj")

    def convolution(self, g: Builder, x: Value) -> Value:
        width, bias = self.settings.hidden_size, self.settings.conv_bias
        gate_before, gate_after, x = g.split(g.linear(x, "in_proj", bias=bias), [width] * 3)
        return g.linear(gate_after * g.causal_convolution(gate_before * x, "conv", bias=bias), "out_proj", bias=bias)

    def mlp(self, g: Builder, x: Value) -> Value:
        return g.linear(g.activation(g.linear(x, "w1"), "silu") * g.linear(x, "w3"), "w2")

    def block(self, g: Builder, x: Value, layer: int) -> Value:
        normed = self.norm(g, x, "operator_norm")
        if self.settings.attends(layer):
            x = x + self.attention(g.at("self_attn"), normed, layer)
        else:
            x = x + self.convolution(g.at("conv"), normed)
        return x + self.mlp(g.at("feed_forward"), self.norm(g, x, "ffn_norm"))

    def final_norm(self, g: Builder, x: Value) -> Value:
        return self.norm(g, x, "embedding_norm")
