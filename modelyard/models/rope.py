"""A config's settings for rotary embedding, and the ways in which they stretch it over a longer context."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from modelyard.config import Record
from modelyard.graphs import Rotary
from modelyard.graphs.graph import Array


class Rope(Record):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10_000
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    # llama3
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    # YaRN
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.rope_type == "llama3" and not (self.low_freq_factor and self.high_freq_factor):
            raise ValueError("llama3 scaling needs low_freq_factor and high_freq_factor")
        return self

    def context(self, positions: int) -> int:
        """The longest sequence, given the config's `positions`. A config that turns YaRN on seldom raises those."""
        stretched = (self.original_max_position_embeddings or positions) * (self.factor or 1)
        return max(positions, int(stretched)) if self.rope_type == "yarn" else positions

    def rotary(self, head_size: int, positions: int) -> Rotary:
        scale = self._yarn_scale(positions) if self.rope_type == "yarn" else 1
        return Rotary(self.frequencies(head_size, positions), self.context(positions), scale)

    def frequencies(self, head_size: int, positions: int) -> Array:
        """Scaling slows the features that turn few times in the original context, and keeps those that turn often."""
        base = Rotary.base_frequencies(self.rope_theta, int(head_size * self.partial_rotary_factor))
        original, factor = self.original_max_position_embeddings or positions, self.factor or 1
        kept: Any
        match self.rope_type:
            case "linear":
                kept = 0
            case "llama3":
                low, high = self.low_freq_factor or 0, self.high_freq_factor or 0
                kept = np.clip((original / (2 * math.pi / base) - low) / (high - low), 0, 1)
            case "yarn":
                kept, factor = self._yarn_kept(len(base), original), self._stretch(positions)
            case _:
                return base
        blended: Array = (1 - kept) * base / factor + kept * base
        return blended

    def _stretch(self, positions: int) -> float:
        return self.factor or positions / (self.original_max_position_embeddings or positions)

    def _yarn_kept(self, pairs: int, original: int) -> Array:
        low, high = (
            pairs * math.log(original / (turns * 2 * math.pi), self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        kept: Array = 1 - np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
        return kept

    def _yarn_scale(self, positions: int) -> float:
        growth = 0.1 * math.log(max(1, self._stretch(positions)))
        upper, lower = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else (1, 0)
        return self.attention_factor or (1 + upper * growth) / (1 + lower * growth)


class PartialRope(Rope):
    """For an architecture that may turn only the first features of each head."""

    partial_rotary_factor: float = Field(1, gt=0, le=1)


def gather_rope(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> Any:
    """transformers 5 keeps in `rope_parameters` what earlier versions spread over several keys."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        return rope
    outside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    rope = {**defaults, **outside, **rope}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if context := config.get("original_max_position_embeddings"):  # this one wins from outside
        rope["original_max_position_embeddings"] = context
    return rope
