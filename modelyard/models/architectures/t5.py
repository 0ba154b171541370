"""T5, in its first version, in version 1.1 (which Flan-T5 uses), and as mT5."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from modelyard.errors import ModelError
from modelyard.graphs import Activation, Builder, Heads, Role, Value
from modelyard.graphs.graph import Array
from modelyard.models import EncoderDecoderModel, EncoderModel, GraphModel, Settings
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

# Relative positions set T5 no limit. This one keeps an encoder layer's scores under 64 MB a head.
MAX_TOKENS = 4096


class T5Settings(Settings):
    vocab_size: PositiveInt
    d_kv: PositiveInt = 64
    num_heads: PositiveInt
    num_layers: PositiveInt
    num_decoder_layers: PositiveInt | None = None
    relative_attention_num_buckets: int = Field(32, ge=4)
    relative_attention_max_distance: PositiveInt = 128
    layer_norm_epsilon: float = 1e-6
    dense_act_fn: Activation
    is_gated_act: bool
    scale_decoder_outputs: bool
    tie_word_embeddings: bool = True
    is_decoder: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _derive(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Newer checkpoints state these. In older ones they follow from other keys."""
        multilingual = config.get("model_type") == "mt5"
        feed_forward = str(config.get("feed_forward_proj", "gated-gelu" if multilingual else "relu"))
        derived = {
            "dense_act_fn": "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-"),
            "is_gated_act": feed_forward.startswith("gated-"),
            "scale_decoder_outputs": config.get("tie_word_embeddings", True) and not multilingual,
        }
        return {**derived, **config}

    @model_validator(mode="after")
    def _reaches_the_shared_buckets(self) -> Self:
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ValueError("relative_attention_max_distance must be more than half the number of buckets")
        return self

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.d_kv, scale=1)


class T5Layers(GraphModel):
    """T5's residual stream grows past fp16's range, so everything that adds to it is marked as wide."""

    Settings = T5Settings
    settings: T5Settings

    @property
    def max_input_tokens(self) -> int:
        return MAX_TOKENS

    def self_attention(self, g: Builder, x: Value, bias: Value) -> Value:
        x = g.attention(g.linear(x, "q", "k", "v"), heads=self.settings.heads, bias=bias)
        return g.at(role=Role.WIDE_RANGE).linear(x, "o")

    def cross_attention(self, g: Builder, x: Value) -> Value:
        x = g.cross_attention(g.linear(x, "q"), heads=self.settings.heads)
        return g.at(role=Role.WIDE_RANGE).linear(x, "o")

    def mlp(self, g: Builder, x: Value) -> Value:
        s, wide = self.settings, g.at(role=Role.WIDE_RANGE)
        if s.is_gated_act:
            return wide.linear(wide.activation(g.linear(x, "wi_0"), s.dense_act_fn) * g.linear(x, "wi_1"), "wo")
        return wide.linear(wide.activation(g.linear(x, "wi"), s.dense_act_fn), "wo")

    def block(self, g: Builder, x: Value, bias: Value, *, decoder: bool) -> Value:
        x = x + self.self_attention(g.at("0.SelfAttention"), self.norm(g, x, "0.layer_norm"), bias)
        if decoder:
            x = x + self.cross_attention(g.at("1.EncDecAttention"), self.norm(g, x, "1.layer_norm"))
        last = 2 if decoder else 1
        return x + self.mlp(g.at(f"{last}.DenseReluDense"), self.norm(g, x, f"{last}.layer_norm"))

    def stack(self, g: Builder, tokens: Value, name: str, layers: int) -> Value:
        decoder = name == "decoder"
        table = _embedding(g, name, self.settings.tie_word_embeddings)
        x = g.at(role=Role.WIDE_RANGE).embed(tokens, table, rows=self.settings.vocab_size)
        bias = self.position_bias(g.at(name), causal=decoder)
        for layer in range(layers):
            x = self.block(g.at(f"{name}.block.{layer}.layer"), x, bias, decoder=decoder)
        return self.norm(g, x, f"{name}.final_layer_norm")

    def encode(self, g: Builder, tokens: Value) -> Value:
        return self.stack(g, tokens, "encoder", self.settings.num_layers)

    def norm(self, g: Builder, x: Value, name: str) -> Value:
        return g.rms_norm(x, name, self.settings.layer_norm_epsilon)

    def position_bias(self, g: Builder, *, causal: bool) -> Value:
        """All of a stack's layers use the first one's table."""
        s, name = self.settings, "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        count, reach = s.relative_attention_num_buckets, s.relative_attention_max_distance
        table = g.weight(name)
        if len(table) != count:
            raise ModelError(f"{name} has {len(table)} buckets where config.json implies {count}.")
        return g.distance_bias(table[distance_buckets(np.arange(-reach, reach + 1), count, reach, causal=causal)])


class T5Encoder(T5Layers, EncoderModel):
    unused_weights = ("decoder.*", "lm_head.*", "shared.weight", "encoder.embed_tokens.weight")


class T5(T5Layers, EncoderDecoderModel):
    unused_weights = ("shared.weight", "*.embed_tokens.weight", "*.EncDecAttention.relative_attention_bias.weight")

    @property
    def max_positions(self) -> int:
        return MAX_TOKENS

    @property
    def start_token(self) -> int:
        """T5 starts from the padding token, which transformers 5 no longer always writes down as the start."""
        settings = {**self.checkpoint_config, **self.generation_config}
        return int(settings.get("decoder_start_token_id", settings.get("pad_token_id")) or 0)

    @property
    def decoder_layers(self) -> int:
        return self.settings.num_decoder_layers or self.settings.num_layers

    def memory(self, g: Builder, encoded: Value) -> Value:
        if not g.has("decoder.final_layer_norm.weight"):
            raise ModelError(
                f"{self.model_dir} holds only an encoder: use it for feature-extraction or sentence-embedding."
            )
        layers = [f"{layer}.layer.1.EncDecAttention.{kind}" for layer in range(self.decoder_layers) for kind in "kv"]
        return g.at("decoder.block").linear(encoded, *layers)

    def decode(self, g: Builder, tokens: Value) -> Value:
        s = self.settings
        x = self.stack(g, tokens, "decoder", self.decoder_layers)
        if s.scale_decoder_outputs and x.width:
            x = x * x.width**-0.5
        tied = s.tie_word_embeddings
        head = g.tied(_embedding(g, "decoder", tied), "lm_head", tied)[1]
        return g.head(x, head, gain=g.weight("decoder.final_layer_norm.weight"))


def distance_buckets(offsets: Array, count: int, reach: int, *, causal: bool) -> Array:
    """Near distances have a bucket each, and those up to `reach` share the others on a log scale."""
    count = count if causal else count // 2  # an encoder has half of them for each direction
    distances, near = np.maximum(-offsets, 0) if causal else np.abs(offsets), count // 2
    # Some distances lie on a bucket's edge, so round as torch does. NumPy's own fp32 logarithm is less exact.
    logs = np.log(np.maximum(distances, near).astype(np.float32) / near, dtype=np.float64).astype(np.float32)
    far = near + (logs / math.log(reach / near) * (count - near)).astype(int)
    buckets = np.where(distances < near, distances, np.minimum(far, count - 1))
    return buckets if causal else buckets + count * (offsets > 0)


def _embedding(g: Builder, stack: str, tied: bool) -> str:
    """One table serves both stacks, and is saved under any of these names. If tied, the head's is another."""
    names = [f"{stack}.embed_tokens", "shared", "encoder.embed_tokens", "decoder.embed_tokens"]
    stored = next((name for name in names if g.has(f"{name}.weight")), "shared")
    return g.tied(stored, "lm_head", tied)[0]


for _name in ("t5", "mt5", "T5"):  # the last is ModelScope's
    MODELS.register_module(Tasks.text2text_generation, _name, T5)
    MODELS.register_module(Tasks.feature_extraction, _name, T5Encoder)
    MODELS.register_module(Tasks.sentence_embedding, _name, T5Encoder)
