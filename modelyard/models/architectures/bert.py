"""BERT."""

from typing import Literal

from pydantic import PositiveInt

from modelyard.graphs import Activation, Builder, Heads, Value
from modelyard.models import EncoderModel, Settings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks


class BertSettings(Settings):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 512
    hidden_act: Activation = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False


@MODELS.register_module(Tasks.feature_extraction, module_name="bert")
@MODELS.register_module(Tasks.sentence_embedding, module_name="bert")
class Bert(EncoderModel):
    Settings = BertSettings
    settings: BertSettings
    weights_prefix = "bert."
    unused_weights = ("embeddings.position_ids", "pooler.*", "cls.*", "classifier.*", "qa_outputs.*")

    def attention(self, g: Builder, x: Value) -> Value:
        s = self.settings
        qkv = [g.linear(x, f"self.{name}", bias=True) for name in ("query", "key", "value")]
        x = g.attention(*qkv, heads=Heads(s.num_attention_heads, s.hidden_size // s.num_attention_heads))
        return g.linear(x, "output.dense", bias=True)

    def mlp(self, g: Builder, x: Value) -> Value:
        x = g.activation(g.linear(x, "intermediate.dense", bias=True), self.settings.hidden_act)
        return g.linear(x, "output.dense", bias=True)

    def block(self, g: Builder, x: Value) -> Value:
        epsilon = self.settings.layer_norm_eps
        x = g.layer_norm(x + self.attention(g.at("attention"), x), "attention.output.LayerNorm", epsilon)
        return g.layer_norm(x + self.mlp(g, x), "output.LayerNorm", epsilon)

    def encode(self, g: Builder, tokens: Value) -> Value:
        s, e = self.settings, g.at("embeddings")
        x = e.embed(tokens, "word_embeddings", rows=s.vocab_size)
        if (types := g.input("token_type_ids")) is None:
            x = x + e.constant(e.weight("token_type_embeddings.weight")[0])
        else:
            x = x + e.embed(types, "token_type_embeddings")
        x = x + e.embed(g.positions, "position_embeddings", rows=s.max_position_embeddings)
        x = e.layer_norm(x, "LayerNorm", s.layer_norm_eps)
        for layer in range(s.num_hidden_layers):
            x = self.block(g.at(f"encoder.layer.{layer}"), x)
        return x
