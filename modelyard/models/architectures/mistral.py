"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from modelyard.models import register_embedder
from modelyard.models.architectures.llama import Llama, LlamaSettings, Off
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class MistralSettings(LlamaSettings):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    attention_bias: Off = False
    mlp_bias: Off = False
    sliding_window: PositiveInt | None = 4096
    layer_types: None = None  # with it, transformers loads the checkpoint as another architecture

    def window(self, layer: int) -> int | None:
        return self.sliding_window


@register_embedder("mistral")
@MODELS.register_module(Tasks.text_generation, module_name="mistral")
class Mistral(Llama):
    Settings = MistralSettings
