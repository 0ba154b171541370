"""GPT-2."""

from typing import ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveInt

from modelyard.graphs import Activation, Builder, Heads, Linear, Role, Value
from modelyard.models import CausalModel, Settings
from modelyard.models.backends.ranks import SplitModel
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class GPT2Settings(Settings):
    n_embd: PositiveInt = Field(768, validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_head: PositiveInt = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_layer: PositiveInt = Field(12, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_positions: PositiveInt = Field(1024, validation_alias=AliasChoices("max_position_embeddings", "n_positions"))
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    add_cross_attention: Literal[False] = False
    is_causal: Literal[True] = True

    def attention_scale(self, layer: int) -> float:
        scale: float = (self.n_embd // self.n_head) ** -0.5 if self.scale_attn_weights else 1
        return scale / (layer + 1 if self.scale_attn_by_inverse_layer_idx else 1)


@MODELS.register_module(Tasks.text_generation, module_name="gpt2")
class GPT2(CausalModel):
    Settings: ClassVar[type[Settings]] = GPT2Settings
    settings: GPT2Settings
    weights_prefix = "transformer."
    unused_weights = ("h.*.attn.bias", "h.*.attn.masked_bias")  # causal masks, which old checkpoints stored

    @property
    def max_positions(self) -> int:
        return self.settings.n_positions

    def attention(self, g: Builder, x: Value, layer: int) -> Value:
        s = self.settings
        heads = Heads(s.n_head, s.n_embd // s.n_head, scale=s.attention_scale(layer))
        qkv = _conv1d(g.at(role=Role.SENSITIVE), x, "c_attn")
        return _conv1d(g, g.attention(qkv, heads=heads), "c_proj")

    def mlp(self, g: Builder, x: Value) -> Value:
        return _conv1d(g, g.activation(_conv1d(g, x, "c_fc"), self.settings.activation_function), "c_proj")

    def block(self, g: Builder, x: Value, layer: int) -> Value:
        epsilon = self.settings.layer_norm_epsilon
        x = x + self.attention(g.at("attn"), g.layer_norm(x, "ln_1", epsilon), layer)
        return x + self.mlp(g.at("mlp"), g.layer_norm(x, "ln_2", epsilon))

    def build(self, g: Builder, tokens: Value) -> Value:
        s = self.settings
        embedding, head = g.tied("wte", "lm_head", s.tie_word_embeddings)
        x = g.embed(tokens, embedding) + g.embed(g.positions, "wpe", rows=s.n_positions)
        for layer in range(s.n_layer):
            x = self.block(g.at(f"h.{layer}"), x, layer)
        return g.head(g.layer_norm(x, "ln_f", s.layer_norm_epsilon), head, gain=g.weight("ln_f.weight"))


@MODELS.register_module(Tasks.text_generation, module_name="gpt2-split")
class SplitGPT2(SplitModel):
    architecture = GPT2


def _conv1d(g: Builder, x: Value, name: str) -> Value:
    """GPT-2 stores its linear layers as [in, out]."""
    return g.linear(x, Linear(name, g.weight(f"{name}.weight").T, g.weight(f"{name}.bias")))
