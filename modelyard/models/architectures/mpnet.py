"""MPNet: RoBERTa with a bias by distance, which every layer shares."""

from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from modelyard.graphs import Builder, Value
from modelyard.models import register_encoder
from modelyard.models.architectures.roberta import Roberta, RobertaSettings
from modelyard.models.architectures.t5 import distance_buckets

_REACH = 128


class MPNetSettings(RobertaSettings):
    relative_attention_num_buckets: Literal[32] = 32

    @model_validator(mode="before")
    @classmethod
    def _fixed(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers reads neither of these from the config."""
        return {**config, "pad_token_id": 1, "type_vocab_size": 0}


@register_encoder("mpnet")
class MPNet(Roberta):
    Settings = MPNetSettings
    weights_prefix = "mpnet."

    def encode(self, g: Builder, tokens: Value) -> Value:
        s, table = self.settings, g.weight("encoder.relative_attention_bias.weight")
        bias = g.distance_bias(table[distance_buckets(np.arange(-_REACH, _REACH + 1), 32, _REACH, causal=False)])
        x = self.embed(g.at("embeddings"), tokens)
        for layer in range(s.num_hidden_layers):
            block = g.at(f"encoder.layer.{layer}")
            inner = block.at("attention.attn")
            attended = inner.attention(inner.linear(x, "q", "k", "v", bias=True), heads=s.heads, bias=bias)
            x = block.layer_norm(x + inner.linear(attended, "o", bias=True), "attention.LayerNorm", s.layer_norm_eps)
            x = block.layer_norm(x + self.mlp(block, x), "output.LayerNorm", s.layer_norm_eps)
        return x
