"""Qwen2 and Qwen3: Llama with biased, or normalised, queries and keys."""

from pydantic import PositiveInt

from modelyard.graphs import Builder, Value
from modelyard.models import register_embedder
from modelyard.models.architectures.llama import LayerTypes, Llama, LlamaSettings, Off
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class Qwen2Settings(LlamaSettings):
    max_position_embeddings: PositiveInt = 32_768
    attention_bias: Off = False
    mlp_bias: Off = False
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes | None = None

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen3Settings(Qwen2Settings):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False


@register_embedder("qwen2")
@MODELS.register_module(Tasks.text_generation, module_name="qwen2")
class Qwen2(Llama):
    Settings = Qwen2Settings

    def qkv(self, g: Builder, x: Value) -> list[Value]:
        return [g.linear(x, "q_proj", "k_proj", "v_proj", bias=True)]


@register_embedder("qwen3")
@MODELS.register_module(Tasks.text_generation, module_name="qwen3")
class Qwen3(Llama):
    Settings = Qwen3Settings

    def qkv(self, g: Builder, x: Value) -> list[Value]:
        return self.normed_heads(g, super().qkv(g, x)[0])
