"""OLMo 2: Llama with its norms after the sublayers, and one norm over all heads for the queries and for the keys."""

from modelyard.graphs import Builder, Value
from modelyard.models.architectures.llama import Llama, LlamaSettings, Off
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class Olmo2Settings(LlamaSettings):
    rms_norm_eps: float = 1e-5
    mlp_bias: Off = False


@MODELS.register_module(Tasks.text_generation, module_name="olmo2")
class Olmo2(Llama):
    Settings = Olmo2Settings

    def qkv(self, g: Builder, x: Value) -> list[Value]:
        q, k, v = g.split(super().qkv(g, x)[0], self.settings.heads.widths)
        return [self.norm(g, q, "q_norm"), self.norm(g, k, "k_norm"), v]

    def block(self, g: Builder, x: Value, layer: int) -> Value:
        x = x + self.norm(g, self.attention(g.at("self_attn"), x, layer), "post_attention_layernorm")
        return x + self.norm(g, self.feed_forward(g, x, layer), "post_feedforward_layernorm")
