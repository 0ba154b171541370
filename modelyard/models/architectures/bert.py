"""BERT."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from modelyard.graphs import Activation, Builder, Heads, Value
from modelyard.models import Backbone, Settings, register_encoder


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
    type_vocab_size: NonNegativeInt = 2

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.hidden_size // self.num_attention_heads)


@register_encoder("bert")
class Bert(Backbone):
    Settings: ClassVar[type[Settings]] = BertSettings
    settings: BertSettings
    weights_prefix = "bert."
    unused_weights: ClassVar[tuple[str, ...]] = (
        "embeddings.position_ids",
        "pooler.*",
        "cls.*",
        "classifier.*",
        "qa_outputs.*",
    )

    def attention(self, g: Builder, x: Value) -> Value:
        qkv = g.linear(x, "self.query", "self.key", "self.value", bias=True)
        return g.linear(g.attention(qkv, heads=self.settings.heads), "output.dense", bias=True)

    def mlp(self, g: Builder, x: Value) -> Value:
        x = g.activation(g.linear(x, "intermediate.dense", bias=True), self.settings.hidden_act)
        return g.linear(x, "output.dense", bias=True)

    def block(self, g: Builder, x: Value) -> Value:
        epsilon = self.settings.layer_norm_eps
        x = g.layer_norm(x + self.attention(g.at("attention"), x), "attention.output.LayerNorm", epsilon)
        return g.layer_norm(x + self.mlp(g, x), "output.LayerNorm", epsilon)

    def positions(self, g: Builder) -> Value | None:
        return g.positions

    def embed(self, g: Builder, tokens: Value) -> Value:
        s = self.settings
        x = g.embed(tokens, "word_embeddings", rows=s.vocab_size)
        if s.type_vocab_size > 1 and (types := g.input("token_type_ids")):
            x = x + g.embed(types, "token_type_embeddings", rows=s.type_vocab_size)
        elif s.type_vocab_size:
            x = x + g.constant(g.weight("token_type_embeddings.weight")[0])
        if positions := self.positions(g):
            x = x + g.embed(positions, "position_embeddings", rows=s.max_position_embeddings)
        return g.layer_norm(x, "LayerNorm", s.layer_norm_eps)

    def encode(self, g: Builder, tokens: Value) -> Value:
        x = self.embed(g.at("embeddings"), tokens)
        for layer in range(self.settings.num_hidden_layers):
            x = self.block(g.at(f"encoder.layer.{layer}"), x)
        return x
