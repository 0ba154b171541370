"""Qwen3 with a mixture of experts in the place of most MLPs, or of all."""

from typing import Literal

from pydantic import AliasChoices, Field, PositiveInt

from modelyard.graphs import Builder, Role, Routing, Value
from modelyard.models.architectures.qwen import Qwen3, Qwen3Settings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class Qwen3MoeSettings(Qwen3Settings):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    num_experts: PositiveInt = Field(128, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


@MODELS.register_module(Tasks.text_generation, module_name="qwen3_moe")
class Qwen3Moe(Qwen3):
    Settings = Qwen3MoeSettings
    settings: Qwen3MoeSettings

    def feed_forward(self, g: Builder, x: Value, layer: int) -> Value:
        s = self.settings
        if layer in (s.mlp_only_layers or ()) or (layer + 1) % s.decoder_sparse_step:
            return super().feed_forward(g, x, layer)
        scores = g.at("mlp", Role.UNQUANTISED).linear(x, "gate")
        routing = Routing(s.num_experts, s.num_experts_per_tok, s.norm_topk_prob)
        return g.at("mlp.experts").experts(x, scores, ("gate_proj", "up_proj", "down_proj"), routing)
