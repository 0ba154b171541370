"""Llama, with the rope scaling of Llama 3."""

import functools
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, PositiveFloat, PositiveInt, model_validator

from modelyard.config import Record
from modelyard.graphs import Activation, Builder, Heads, Role, Rotary, Value
from modelyard.graphs.graph import Array
from modelyard.models import CausalModel, Settings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

Off = Annotated[bool, AfterValidator(lambda _: False)]
"""A switch of Llama's that a related architecture lacks, whatever its config.json says."""


class Rope(Record):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.rope_type == "llama3" and not (self.low_freq_factor and self.high_freq_factor):
            raise ValueError("llama3 scaling needs low_freq_factor and high_freq_factor")
        return self

    def frequencies(self, head_size: int, positions: int) -> Array:
        base = Rotary.base_frequencies(self.rope_theta, head_size)
        if self.rope_type == "default":
            return base
        if self.rope_type == "linear":
            return base / self.factor
        # llama3 slows the features that turn few times within the original context, and keeps those that turn often.
        assert self.low_freq_factor
        assert self.high_freq_factor
        turns = (self.original_max_position_embeddings or positions) / (2 * math.pi / base)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        blended: Array = (1 - kept) * base / self.factor + kept * base
        return blended


class LlamaSettings(Settings):
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    hidden_act: Activation = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    is_causal: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 keeps in `rope_parameters` what earlier versions spread over several keys."""
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if isinstance(rope, dict):
            outside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
            rope = {**outside, **rope}
            rope.setdefault("rope_type", rope.pop("type", "default"))
            if context := config.get("original_max_position_embeddings"):  # this one wins from outside
                rope["original_max_position_embeddings"] = context
        return {**config, "rope_parameters": rope}

    @property
    def heads(self) -> Heads:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        return Heads(self.num_attention_heads, size, self.num_key_value_heads)

    def window(self, layer: int) -> int | None:
        return None


@MODELS.register_module(Tasks.text_generation, module_name="llama")
class Llama(CausalModel):
    Settings = LlamaSettings
    settings: LlamaSettings
    weights_prefix = "model."
    unused_weights = ("*.rotary_emb.inv_freq",)

    @functools.cached_property
    def rotary(self) -> Rotary:
        s = self.settings
        return Rotary(s.rope_parameters.frequencies(s.heads.size, self.max_positions), self.max_positions)

    def qkv(self, g: Builder, x: Value) -> list[Value]:
        return [g.linear(x, "q_proj", "k_proj", "v_proj", bias=self.settings.attention_bias)]

    def attention(self, g: Builder, x: Value, layer: int) -> Value:
        s = self.settings
        x = g.attention(
            *self.qkv(g.at(role=Role.SENSITIVE), x), heads=s.heads, rotary=self.rotary, window=s.window(layer)
        )
        return g.linear(x, "o_proj", bias=s.attention_bias)

    def mlp(self, g: Builder, x: Value) -> Value:
        s = self.settings
        gate = g.activation(g.linear(x, "gate_proj", bias=s.mlp_bias), s.hidden_act)
        return g.linear(gate * g.linear(x, "up_proj", bias=s.mlp_bias), "down_proj", bias=s.mlp_bias)

    def block(self, g: Builder, x: Value, layer: int) -> Value:
        epsilon = self.settings.rms_norm_eps
        x = x + self.attention(g.at("self_attn"), g.rms_norm(x, "input_layernorm", epsilon), layer)
        return x + self.mlp(g.at("mlp"), g.rms_norm(x, "post_attention_layernorm", epsilon))

    def build(self, g: Builder, tokens: Value) -> Value:
        s = self.settings
        embedding, head = g.tied("embed_tokens", "lm_head", s.tie_word_embeddings)
        x = g.embed(tokens, embedding)
        for layer in range(s.num_hidden_layers):
            x = self.block(g.at(f"layers.{layer}"), x, layer)
        return g.head(g.rms_norm(x, "norm", s.rms_norm_eps), head)
