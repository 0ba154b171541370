"""Llama. Most later decoders differ from it in a few parts, so each part is a method."""

import functools
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, PositiveInt, model_validator

from modelyard.graphs import Activation, Builder, Heads, Role, Rotary, Value
from modelyard.models import CausalModel, Settings, register_embedder
from modelyard.models.rope import Rope, gather_rope
from modelyard.models.weights import Prefix
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

Off = Annotated[bool, AfterValidator(lambda _: False)]
"""A switch of Llama's that a related architecture lacks, whatever its config.json says."""

LayerTypes = list[Literal["full_attention", "sliding_attention"]]

TEXT_PART = ("language_model.model.", "model.language_model.", "language_model.", "model.")
"""The `weights_prefix` of a model that may be the text part of a multimodal checkpoint."""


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

    rope_defaults: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _translated(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = cls.translate(config)
        return {**config, "rope_parameters": gather_rope(config, cls.rope_defaults)}

    @model_validator(mode="after")
    def _one_type_a_layer(self) -> Self:
        if (types := getattr(self, "layer_types", None)) and len(types) != self.num_hidden_layers:
            raise ValueError(f"layer_types lists {len(types)} layers of {self.num_hidden_layers}")
        return self

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        """From a family's own keys to these."""
        return config

    @property
    def heads(self) -> Heads:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        return Heads(self.num_attention_heads, size, self.num_key_value_heads, self.score_scale)

    @property
    def score_scale(self) -> float | None:
        return None

    def window(self, layer: int) -> int | None:
        return None


@register_embedder("llama")
@MODELS.register_module(Tasks.text_generation, module_name="llama")
class Llama(CausalModel):
    Settings: ClassVar[type[LlamaSettings]] = LlamaSettings
    settings: LlamaSettings
    weights_prefix: ClassVar[Prefix] = "model."
    unused_weights: ClassVar[tuple[str, ...]] = ("*.rotary_emb.inv_freq",)

    @property
    def max_positions(self) -> int:
        return self.settings.rope_parameters.context(self.settings.max_position_embeddings)

    @functools.cached_property
    def rotary(self) -> Rotary:
        s = self.settings
        return s.rope_parameters.rotary(s.heads.size, s.max_position_embeddings)

    def scoring(self, layer: int) -> dict[str, Any]:
        """The keywords of `g.attention`."""
        return {"heads": self.settings.heads, "rotary": self.rotary, "window": self.settings.window(layer)}

    def norm(self, g: Builder, x: Value, name: str, head_size: int | None = None) -> Value:
        return g.rms_norm(x, name, self.settings.rms_norm_eps, head_size=head_size)

    def qkv(self, g: Builder, x: Value) -> list[Value]:
        return [g.linear(x, "q_proj", "k_proj", "v_proj", bias=self.settings.attention_bias)]

    def normed_heads(self, g: Builder, qkv: Value, names: tuple[str, str] = ("q_norm", "k_norm")) -> list[Value]:
        """For the families that normalise each head's queries and keys."""
        heads = self.settings.heads
        q, k, v = g.split(qkv, heads.widths)
        return [self.norm(g, q, names[0], heads.size), self.norm(g, k, names[1], heads.size), v]

    def attention(self, g: Builder, x: Value, layer: int) -> Value:
        x = g.attention(*self.qkv(g.at(role=Role.SENSITIVE), x), **self.scoring(layer))
        return g.linear(x, "o_proj", bias=self.settings.attention_bias)

    def mlp(self, g: Builder, x: Value) -> Value:
        s = self.settings
        gate = g.activation(g.linear(x, "gate_proj", bias=s.mlp_bias), s.hidden_act)
        return g.linear(gate * g.linear(x, "up_proj", bias=s.mlp_bias), "down_proj", bias=s.mlp_bias)

    def feed_forward(self, g: Builder, x: Value, layer: int) -> Value:
        return self.mlp(g.at("mlp"), x)

    def block(self, g: Builder, x: Value, layer: int) -> Value:
        x = x + self.attention(g.at("self_attn"), self.norm(g, x, "input_layernorm"), layer)
        return x + self.feed_forward(g, self.norm(g, x, "post_attention_layernorm"), layer)

    def embed(self, g: Builder, tokens: Value, name: str) -> Value:
        return g.embed(tokens, name)

    def final_norm(self, g: Builder, x: Value) -> Value:
        return self.norm(g, x, "norm")

    def hidden_states(self, g: Builder, tokens: Value) -> Value:
        x = self.embed(g, tokens, self._embedding_and_head(g)[0])
        for layer in range(self.settings.num_hidden_layers):
            x = self.block(g.at(f"layers.{layer}"), x, layer)
        return self.final_norm(g, x)

    def build(self, g: Builder, tokens: Value) -> Value:
        return g.head(self.hidden_states(g, tokens), self._embedding_and_head(g)[1])

    def _embedding_and_head(self, g: Builder) -> tuple[str, str]:
        return g.tied("embed_tokens", "lm_head", self.settings.tie_word_embeddings)
