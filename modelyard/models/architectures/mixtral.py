"""Mixtral: Mistral with a mixture of experts for each MLP."""

from typing import Literal

from pydantic import PositiveInt

from modelyard.graphs import Builder, Role, Routing, Value
from modelyard.models.architectures.llama import Llama
from modelyard.models.architectures.mistral import MistralSettings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class MixtralSettings(MistralSettings):
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    rope_defaults = {"rope_theta": 1e6}


@MODELS.register_module(Tasks.text_generation, module_name="mixtral")
class Mixtral(Llama):
    Settings = MixtralSettings
    settings: MixtralSettings

    def feed_forward(self, g: Builder, x: Value, layer: int) -> Value:
        s, g = self.settings, g.at("block_sparse_moe")
        scores = g.at(role=Role.UNQUANTISED).linear(x, "gate")
        routing = Routing(s.num_local_experts, s.num_experts_per_tok, normalised=True)
        return g.at("experts").experts(x, scores, ("w1", "w3", "w2"), routing)
