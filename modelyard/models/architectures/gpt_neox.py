"""GPT-NeoX and Pythia."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt, model_validator

from modelyard.errors import ModelError
from modelyard.graphs import Activation, Builder, Heads, Linear, Role, Rotary, Value
from modelyard.models import CausalModel, Settings
from modelyard.models.rope import PartialRope, gather_rope
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class GPTNeoXSettings(Settings):
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    hidden_act: Activation = "gelu"
    layer_norm_eps: float = 1e-5
    use_parallel_residual: bool = True
    attention_bias: bool = True
    tie_word_embeddings: bool = False
    rope_parameters: PartialRope
    is_causal: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        old = {
            "rope_theta": config.get("rotary_emb_base", 10_000),
            "partial_rotary_factor": config.get("rotary_pct", 0.25),
        }
        return {**config, "rope_parameters": gather_rope(config | old, {})}

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.hidden_size // self.num_attention_heads)


@MODELS.register_module(Tasks.text_generation, module_name="gpt_neox")
class GPTNeoX(CausalModel):
    Settings = GPTNeoXSettings
    settings: GPTNeoXSettings
    weights_prefix = "gpt_neox."
    unused_weights = ("*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq")

    @property
    def max_positions(self) -> int:
        return self.settings.rope_parameters.context(self.settings.max_position_embeddings)

    def attention(self, g: Builder, x: Value, rotary: Rotary) -> Value:
        """The checkpoint has each head's query, key and value together."""
        s, name = self.settings, "query_key_value"
        order = np.arange(sum(s.heads.widths)).reshape(s.heads.count, 3, -1).transpose(1, 0, 2).ravel()
        arrays = [g.weight(f"{name}.{kind}") for kind in ("weight", "bias")[: 1 + s.attention_bias]]
        if any(len(array) != len(order) for array in arrays):
            raise ModelError(f"{name} has {len(arrays[0])} features where config.json implies {len(order)}.")
        qkv = g.at(role=Role.SENSITIVE).linear(x, Linear(name, *(array[order] for array in arrays)))
        return g.linear(g.attention(qkv, heads=s.heads, rotary=rotary), "dense", bias=s.attention_bias)

    def mlp(self, g: Builder, x: Value) -> Value:
        x = g.activation(g.linear(x, "dense_h_to_4h", bias=True), self.settings.hidden_act)
        return g.linear(x, "dense_4h_to_h", bias=True)

    def block(self, g: Builder, x: Value, rotary: Rotary) -> Value:
        s = self.settings
        attended = x + self.attention(g.at("attention"), g.layer_norm(x, "input_layernorm", s.layer_norm_eps), rotary)
        normed = g.layer_norm(x if s.use_parallel_residual else attended, "post_attention_layernorm", s.layer_norm_eps)
        return attended + self.mlp(g.at("mlp"), normed)

    def build(self, g: Builder, tokens: Value) -> Value:
        s = self.settings
        embedding, head = g.tied(
            "embed_in", "lm_head" if g.has("lm_head.weight") else "embed_out", s.tie_word_embeddings
        )
        x, rotary = g.embed(tokens, embedding), s.rope_parameters.rotary(s.heads.size, s.max_position_embeddings)
        for layer in range(s.num_hidden_layers):
            x = self.block(g.at(f"layers.{layer}"), x, rotary)
        return g.head(g.layer_norm(x, "final_layer_norm", s.layer_norm_eps), head)
