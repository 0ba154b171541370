"""Phi-3 and Phi-4: Llama with joined matrices, partial rotary embedding and LongRoPE."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import PositiveFloat, PositiveInt, model_validator

from modelyard.graphs import Builder, Linear, Rotary, Value
from modelyard.models.architectures.llama import Llama, LlamaSettings, Off
from modelyard.models.rope import PartialRope
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class LongRope(PartialRope):
    """It has one set of factors for sequences that fit the original context, and another for longer ones."""

    rope_type: Literal["default", "longrope", "su"] = "default"  # type: ignore[assignment]
    short_factor: list[PositiveFloat] = []
    long_factor: list[PositiveFloat] = []

    def rotary(self, head_size: int, positions: int) -> Rotary:
        if self.rope_type == "default":
            return super().rotary(head_size, positions)
        base, original = self.frequencies(head_size, positions), self.original_max_position_embeddings or positions
        scale = self.attention_factor or math.sqrt(1 + math.log(max(1, self._stretch(positions)), original))
        short, long = (base / np.array(each, np.float32) for each in (self.short_factor, self.long_factor))
        return Rotary(long, positions, scale, while_short=Rotary(short, original, scale))


class Phi3Settings(LlamaSettings):
    max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: float = 1e-5
    attention_bias: Off = False
    mlp_bias: Off = False
    sliding_window: PositiveInt | None = None
    rope_parameters: LongRope

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"original_max_position_embeddings": 4096, **config}

    @model_validator(mode="after")
    def _a_factor_for_each_pair(self) -> Self:
        rope = self.rope_parameters
        pairs = len(rope.frequencies(self.heads.size, self.max_position_embeddings))
        if rope.rope_type != "default" and not len(rope.short_factor) == len(rope.long_factor) == pairs:
            raise ValueError(f"short_factor and long_factor need {pairs} numbers each")
        return self

    def window(self, layer: int) -> int | None:
        return self.sliding_window


@MODELS.register_module(Tasks.text_generation, module_name="phi3")
class Phi3(Llama):
    Settings = Phi3Settings

    def qkv(self, g: Builder, x: Value) -> list[Value]:
        return [g.linear(x, "qkv_proj")]

    def mlp(self, g: Builder, x: Value) -> Value:
        gate, up = (
            g.linear(x, Linear("gate_up_proj", half)) for half in np.array_split(g.weight("gate_up_proj.weight"), 2)
        )
        return g.linear(g.activation(gate, self.settings.hidden_act) * up, "down_proj")
