"""GPT-BigCode, the architecture of StarCoder: GPT-2 with one head of keys and values for all its queries."""

from typing import Literal

from pydantic import PositiveInt

from modelyard import Tasks
from modelyard.graphs import Activation, Builder, Heads, Value
from modelyard.models import CausalModel, Settings
from modelyard.registry import MODELS


class BigCodeSettings(Settings):
    n_embd: PositiveInt
    n_head: PositiveInt
    n_layer: PositiveInt
    n_positions: PositiveInt
    activation_function: Activation = "gelu_pytorch_tanh"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    multi_query: Literal[True] = True
    scale_attn_weights: Literal[True] = True


@MODELS.register_module(Tasks.text_generation, module_name="gpt_bigcode")
class BigCode(CausalModel):
    Settings = BigCodeSettings
    weights_prefix = "transformer."

    @property
    def max_positions(self) -> int:
        return int(self.settings.n_positions)

    def build(self, g: Builder, tokens: Value) -> Value:
        s = self.settings
        heads = Heads(s.n_head, s.n_embd // s.n_head, 1)
        embedding, head = g.tied("wte", "lm_head", s.tie_word_embeddings)

        x = g.embed(tokens, embedding) + g.embed(g.positions, "wpe", rows=s.n_positions)
        for layer in range(s.n_layer):
            block = g.at(f"h.{layer}")
            attention, mlp = block.at("attn"), block.at("mlp")

            qkv = attention.linear(block.layer_norm(x, "ln_1", s.layer_norm_epsilon), "c_attn", bias=True)
            x = x + attention.linear(attention.attention(qkv, heads=heads), "c_proj", bias=True)

            wide = mlp.linear(block.layer_norm(x, "ln_2", s.layer_norm_epsilon), "c_fc", bias=True)
            x = x + mlp.linear(mlp.activation(wide, s.activation_function), "c_proj", bias=True)
        return g.head(g.layer_norm(x, "ln_f", s.layer_norm_epsilon), head)
