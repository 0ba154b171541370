"""Gemma 2, and Gemma 3's text model: Llama with a norm on both sides of each sublayer, and windows in most layers."""

import functools
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from modelyard.graphs import Activation, Builder, Role, Rotary, Value
from modelyard.models.architectures.llama import TEXT_PART, LayerTypes, Llama, LlamaSettings, Off
from modelyard.models.rope import Rope
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class GemmaSettings(LlamaSettings):
    """Multimodal checkpoints leave out the keys that have these values."""

    hidden_size: PositiveInt = 2304
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: Activation = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    mlp_bias: Off = False
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    layer_types: LayerTypes | None = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] | None = None

    @property
    def score_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else bool((layer + 1) % self.period)

    @property
    def period(self) -> int:
        """The last of so many layers sees everything."""
        return 2

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None


class Gemma2Settings(GemmaSettings):
    max_position_embeddings: PositiveInt = 8192
    final_logit_softcapping: PositiveFloat | None = 30
    attn_logit_softcapping: PositiveFloat | None = 50


class Gemma3Settings(GemmaSettings):
    max_position_embeddings: PositiveInt = 131_072
    sliding_window_pattern: PositiveInt = 6
    local_rope: Rope

    rope_defaults = {"rope_theta": 1e6}

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Windowed layers have a rope of their own, which is never scaled."""
        ropes = config.get("rope_parameters") or {}
        local = {"rope_theta": config.get("rope_local_base_freq", 10_000), **(ropes.get("sliding_attention") or {})}
        whole = {**(ropes.get("full_attention") or {}), **(config.get("rope_scaling") or {})}
        return {**config, "rope_scaling": None, "rope_parameters": whole, "local_rope": local}

    @property
    def period(self) -> int:
        return self.sliding_window_pattern


class Gemma(Llama):
    settings: GemmaSettings

    def norm(self, g: Builder, x: Value, name: str, head_size: int | None = None) -> Value:
        return g.rms_norm(x, name, self.settings.rms_norm_eps, head_size=head_size, offset=1)

    def embed(self, g: Builder, tokens: Value, name: str) -> Value:
        return g.at(role=Role.WIDE_RANGE).embed(tokens, name) * float(self.settings.hidden_size**0.5)

    def block(self, g: Builder, x: Value, layer: int) -> Value:
        """The sum of the layers' results grows past what fp16 holds, so it and the norms that feed it stay in fp32."""
        attended = self.attention(g.at("self_attn"), self.norm(g, x, "input_layernorm"), layer)
        x = x + self.norm(g, attended.cast(x.dtype), "post_attention_layernorm")
        fed = self.feed_forward(g, self.norm(g, x, "pre_feedforward_layernorm"), layer)
        return x + self.norm(g, fed.cast(x.dtype), "post_feedforward_layernorm")

    def build(self, g: Builder, tokens: Value) -> Value:
        logits, cap = super().build(g, tokens), self.settings.final_logit_softcapping
        return g.op("Tanh", logits * (1 / cap)) * cap if cap else logits


@MODELS.register_module(Tasks.text_generation, module_name="gemma2")
class Gemma2(Gemma):
    Settings = Gemma2Settings
    settings: Gemma2Settings

    def scoring(self, layer: int) -> dict[str, Any]:
        return super().scoring(layer) | {"soft_cap": self.settings.attn_logit_softcapping}


@MODELS.register_module(Tasks.text_generation, module_name="gemma3")
@MODELS.register_module(Tasks.text_generation, module_name="gemma3_text")
class Gemma3(Gemma):
    Settings = Gemma3Settings
    settings: Gemma3Settings
    weights_prefix = TEXT_PART
    unused_weights = ("vision_tower.*", "multi_modal_projector.*")

    @functools.cached_property
    def local_rotary(self) -> Rotary:
        return self.settings.local_rope.rotary(self.settings.heads.size, self.max_positions)

    def scoring(self, layer: int) -> dict[str, Any]:
        return super().scoring(layer) | ({"rotary": self.local_rotary} if self.settings.slides(layer) else {})

    def qkv(self, g: Builder, x: Value) -> list[Value]:
        return self.normed_heads(g, super().qkv(g, x)[0])
