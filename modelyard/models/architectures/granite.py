"""Granite: Llama with four constant factors."""

from pydantic import PositiveFloat

from modelyard.graphs import Builder, Value
from modelyard.models.architectures.llama import Llama, LlamaSettings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class GraniteSettings(LlamaSettings):
    embedding_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    @property
    def score_scale(self) -> float:
        return self.attention_multiplier


@MODELS.register_module(Tasks.text_generation, module_name="granite")
class Granite(Llama):
    Settings = GraniteSettings
    settings: GraniteSettings

    def embed(self, g: Builder, tokens: Value, name: str) -> Value:
        return g.embed(tokens, name) * self.settings.embedding_multiplier

    def attention(self, g: Builder, x: Value, layer: int) -> Value:
        return super().attention(g, x, layer) * self.settings.residual_multiplier

    def mlp(self, g: Builder, x: Value) -> Value:
        return super().mlp(g, x) * self.settings.residual_multiplier

    def build(self, g: Builder, tokens: Value) -> Value:
        return super().build(g, tokens) * (1 / self.settings.logits_scaling)
