"""ModernBERT: norms first, rotary positions, a gated MLP, and a window in most layers."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt, model_validator

from modelyard.config import Record
from modelyard.graphs import Activation, Builder, Heads, Linear, Rotary, Value
from modelyard.models import Backbone, Head, Settings, register_encoder

LayerType = Literal["full_attention", "sliding_attention"]


class _Rope(Record):
    rope_type: Literal["default"] = "default"
    rope_theta: PositiveFloat


class ModernBertSettings(Settings):
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 22
    num_attention_heads: PositiveInt = 12
    max_position_embeddings: PositiveInt = 8192
    hidden_activation: Activation = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: PositiveInt = 128
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, _Rope]
    rope_scaling: None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Activation = "gelu"

    @model_validator(mode="before")
    @classmethod
    def _ropes(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Older checkpoints have a key for each base."""
        bases = {
            "full_attention": {"rope_theta": config.get("global_rope_theta", 160_000)},
            "sliding_attention": {"rope_theta": config.get("local_rope_theta", 10_000)},
        }
        return {**config, "rope_parameters": {**bases, **(config.get("rope_parameters") or {})}}

    def layer_type(self, layer: int) -> LayerType:
        if self.layer_types:
            return self.layer_types[layer]
        return "sliding_attention" if layer % self.global_attn_every_n_layers else "full_attention"


@register_encoder("modernbert")
class ModernBert(Backbone):
    Settings = ModernBertSettings
    settings: ModernBertSettings
    weights_prefix = "model."
    unused_weights = ("head.*", "decoder.*", "classifier.*")

    def attention(self, g: Builder, x: Value, rotary: Rotary, window: int | None) -> Value:
        s = self.settings
        heads = Heads(s.num_attention_heads, s.hidden_size // s.num_attention_heads)
        x = g.attention(g.linear(x, "Wqkv", bias=s.attention_bias), heads=heads, rotary=rotary, window=window)
        return g.linear(x, "Wo", bias=s.attention_bias)

    def mlp(self, g: Builder, x: Value) -> Value:
        s, weights = self.settings, np.array_split(g.weight("Wi.weight"), 2)
        biases = np.array_split(g.weight("Wi.bias"), 2) if s.mlp_bias else [None, None]
        gate, up = (g.linear(x, Linear(*half)) for half in zip(("gate", "up"), weights, biases, strict=True))
        return g.linear(g.activation(gate, s.hidden_activation) * up, "Wo", bias=s.mlp_bias)

    def norm(self, g: Builder, x: Value, name: str) -> Value:
        return g.layer_norm(x, name, self.settings.norm_eps, bias=self.settings.norm_bias)

    def encode(self, g: Builder, tokens: Value) -> Value:
        s, size = self.settings, self.settings.hidden_size // self.settings.num_attention_heads
        rotaries = {
            kind: Rotary(Rotary.base_frequencies(rope.rope_theta, size), s.max_position_embeddings)
            for kind, rope in s.rope_parameters.items()
        }
        x = self.norm(g, g.embed(tokens, "embeddings.tok_embeddings", rows=s.vocab_size), "embeddings.norm")
        for layer in range(s.num_hidden_layers):
            block, kind = g.at(f"layers.{layer}"), s.layer_type(layer)
            window = s.local_attention // 2 + 1 if kind == "sliding_attention" else None
            normed = self.norm(block, x, "attn_norm") if layer else x
            x = x + self.attention(block.at("attn"), normed, rotaries[kind], window)
            x = x + self.mlp(block.at("mlp"), self.norm(block, x, "mlp_norm"))
        return self.norm(g, x, "final_norm")

    @property
    def sequence_head(self) -> Head:
        s = self.settings
        return Head("classifier", "head.dense", s.classifier_activation, "head.norm", s.norm_eps, s.classifier_pooling)

    token_head = span_head = sequence_head

    @property
    def mask_head(self) -> Head:
        return self.sequence_head._replace(output="decoder", tied_to="embeddings.tok_embeddings")
