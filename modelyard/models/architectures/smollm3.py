"""SmolLM3: Llama with no rotary embedding in some layers."""

from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from modelyard.models.architectures.llama import LayerTypes, Llama, LlamaSettings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class SmolLM3Settings(LlamaSettings):
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    tie_word_embeddings: bool = True
    no_rope_layers: list[Literal[0, 1]] | None = None  # despite its name, 1 marks the layers that have rope
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: LayerTypes | None = None

    rope_defaults = {"rope_theta": 2e6}

    @model_validator(mode="after")
    def _a_mark_for_each_layer(self) -> Self:
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"no_rope_layers lists {len(self.no_rope_layers)} layers of {self.num_hidden_layers}")
        return self

    def has_rope(self, layer: int) -> bool:
        return bool(self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval)

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if self.use_sliding_window and not self.has_rope(layer) else None


@MODELS.register_module(Tasks.text_generation, module_name="smollm3")
class SmolLM3(Llama):
    Settings = SmolLM3Settings
    settings: SmolLM3Settings

    def scoring(self, layer: int) -> dict[str, Any]:
        return super().scoring(layer) | ({} if self.settings.has_rope(layer) else {"rotary": None})
