"""DistilBERT."""

from pydantic import PositiveInt

from modelyard.graphs import Activation, Builder, Heads, Value
from modelyard.models import Backbone, Head, Settings, register_encoder

_EPSILON = 1e-12


class DistilBertSettings(Settings):
    vocab_size: PositiveInt
    dim: PositiveInt = 768
    n_layers: PositiveInt = 6
    n_heads: PositiveInt = 12
    max_position_embeddings: PositiveInt = 512
    activation: Activation = "gelu"


@register_encoder("distilbert")
class DistilBert(Backbone):
    Settings = DistilBertSettings
    settings: DistilBertSettings
    weights_prefix = "distilbert."
    unused_weights = ("embeddings.position_ids", "vocab_*", "*classifier.*", "qa_outputs.*")

    def attention(self, g: Builder, x: Value) -> Value:
        heads = Heads(self.settings.n_heads, self.settings.dim // self.settings.n_heads)
        x = g.attention(g.linear(x, "q_lin", "k_lin", "v_lin", bias=True), heads=heads)
        return g.linear(x, "out_lin", bias=True)

    def mlp(self, g: Builder, x: Value) -> Value:
        return g.linear(g.activation(g.linear(x, "lin1", bias=True), self.settings.activation), "lin2", bias=True)

    def block(self, g: Builder, x: Value) -> Value:
        x = g.layer_norm(x + self.attention(g.at("attention"), x), "sa_layer_norm", _EPSILON)
        return g.layer_norm(x + self.mlp(g.at("ffn"), x), "output_layer_norm", _EPSILON)

    def encode(self, g: Builder, tokens: Value) -> Value:
        s, e = self.settings, g.at("embeddings")
        x = e.embed(tokens, "word_embeddings", rows=s.vocab_size)
        x = x + e.embed(g.positions, "position_embeddings", rows=s.max_position_embeddings)
        x = e.layer_norm(x, "LayerNorm", _EPSILON)
        for layer in range(s.n_layers):
            x = self.block(g.at(f"transformer.layer.{layer}"), x)
        return x

    @property
    def sequence_head(self) -> Head:
        return Head("classifier", "pre_classifier", "relu")

    @property
    def mask_head(self) -> Head:
        layers = Head("vocab_projector", "vocab_transform", self.settings.activation, "vocab_layer_norm", _EPSILON)
        return layers._replace(tied_to="embeddings.word_embeddings")
