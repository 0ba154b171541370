"""BART: to generate, to encode, and to classify."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from modelyard.errors import InputError
from modelyard.graphs import Activation, Builder, Heads, Role, Value
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.models import EncoderDecoderModel, EncoderModel, GraphModel, Settings
from modelyard.models.protocols import Row, SequenceClassifier
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

_EPSILON = 1e-5
_POSITION_OFFSET = 2
_HIDDEN = -30_000  # added to the score of a key that a query may not see; fp16 holds it, even beside the padding mask
_TABLES = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
_COPIES = tuple(f"{name}.weight" for name in _TABLES)


class BartSettings(Settings):
    vocab_size: PositiveInt = 50_265
    d_model: PositiveInt = 1024
    encoder_layers: PositiveInt = 12
    encoder_attention_heads: PositiveInt = 16
    decoder_layers: PositiveInt = 12
    decoder_attention_heads: PositiveInt = 16
    max_position_embeddings: PositiveInt = 1024
    activation_function: Activation = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool = True
    normalize_before: Literal[False] = False
    add_final_layer_norm: Literal[False] = False

    def heads(self, stack: str) -> Heads:
        count = self.encoder_attention_heads if stack == "encoder" else self.decoder_attention_heads
        return Heads(count, self.d_model // count)


class ClassifierSettings(BartSettings):
    decoder_start_token_id: NonNegativeInt
    eos_token_id: NonNegativeInt


class BartLayers(GraphModel):
    Settings: ClassVar[type[Settings]] = BartSettings
    settings: BartSettings
    weights_prefix = "model."

    unstated: ClassVar[Mapping[str, int]] = {"decoder_start_token_id": 2, "eos_token_id": 2, "forced_eos_token_id": 2}
    """What transformers assumes where `config.json` is silent."""

    @classmethod
    def read_config(cls, repository: Repository) -> dict[str, Any]:
        config = {**cls.unstated, **super().read_config(repository)}
        if config.get("force_bos_token_to_be_generated") and config.get("forced_bos_token_id") is None:
            config["forced_bos_token_id"] = config.get("bos_token_id", 0)
        return config

    def self_attention(self, g: Builder, x: Value, stack: str, bias: Value | None = None) -> Value:
        qkv = g.at("self_attn").linear(x, "q_proj", "k_proj", "v_proj", bias=True)
        attended = g.at("self_attn").attention(qkv, heads=self.settings.heads(stack), bias=bias)
        return g.layer_norm(x + g.linear(attended, "self_attn.out_proj", bias=True), "self_attn_layer_norm", _EPSILON)

    def cross_attention(self, g: Builder, x: Value, encoded: Value | None = None) -> Value:
        """It reads the cache, unless it is given the encoder's states: one for each of its own tokens."""
        inner, heads = g.at("encoder_attn"), self.settings.heads("decoder")
        queries = inner.linear(x, "q_proj", bias=True)
        if encoded is None:
            attended = inner.cross_attention(queries, heads=heads)
        else:
            keys, values = (inner.linear(encoded, name, bias=True) for name in ("k_proj", "v_proj"))
            attended = inner.attention(queries, keys, values, heads=heads)
        return g.layer_norm(x + inner.linear(attended, "out_proj", bias=True), "encoder_attn_layer_norm", _EPSILON)

    def mlp(self, g: Builder, x: Value) -> Value:
        hidden = g.activation(g.linear(x, "fc1", bias=True), self.settings.activation_function)
        return g.layer_norm(x + g.linear(hidden, "fc2", bias=True), "final_layer_norm", _EPSILON)

    def table(self, g: Builder, stack: str) -> tuple[str, int]:
        """The name of a stack's token embeddings, and their number. Both stacks share one, saved under any name."""
        stored = next((name for name in (f"{stack}.embed_tokens", *_TABLES) if g.has(f"{name}.weight")), "shared")
        return g.tied(stored, "lm_head", self.settings.tie_word_embeddings)[0], self.settings.vocab_size

    def add_positions(self, g: Builder, x: Value) -> Value:
        rows = self.settings.max_position_embeddings + _POSITION_OFFSET
        x = x + g.embed(g.positions + _POSITION_OFFSET, "embed_positions", rows=rows)
        return g.layer_norm(x, "layernorm_embedding", _EPSILON)

    def embed(self, g: Builder, tokens: Value, stack: str) -> Value:
        s, (table, rows) = self.settings, self.table(g, stack)
        x = g.embed(tokens, table, rows=rows)
        return self.add_positions(g.at(stack), x * s.d_model**0.5 if s.scale_embedding else x)

    def encode(self, g: Builder, tokens: Value) -> Value:
        x = self.embed(g, tokens, "encoder")
        for layer in range(self.settings.encoder_layers):
            block = g.at(f"encoder.layers.{layer}")
            x = self.mlp(block, self.self_attention(block, x, "encoder"))
        return x

    def decoder(self, g: Builder, tokens: Value, encoded: Value | None = None, bias: Value | None = None) -> Value:
        x = self.embed(g, tokens, "decoder")
        for layer in range(self.settings.decoder_layers):
            block = g.at(f"decoder.layers.{layer}")
            x = self.self_attention(block, x, "decoder", bias)
            x = self.mlp(block, self.cross_attention(block, x, encoded))
        return x


@MODELS.register_module(Tasks.feature_extraction, module_name="bart")
@MODELS.register_module(Tasks.sentence_embedding, module_name="bart")
class BartEncoder(BartLayers, EncoderModel):
    unused_weights = (
        *_COPIES,
        "*.version",
        "decoder.*",
        "lm_head.*",
        "final_logits_bias",
        "classification_head.*",
        "qa_outputs.*",
    )


@MODELS.register_module(Tasks.text2text_generation, module_name="bart")
class Bart(BartLayers, EncoderDecoderModel):
    unused_weights: ClassVar[tuple[str, ...]] = (*_COPIES, "*.version")

    def memory(self, g: Builder, encoded: Value) -> Value:
        layers = [f"{layer}.encoder_attn.{kind}_proj" for layer in range(self.settings.decoder_layers) for kind in "kv"]
        return g.at("decoder.layers").linear(encoded, *layers, bias=True)

    def decode(self, g: Builder, tokens: Value) -> Value:
        s, x = self.settings, self.decoder(g, tokens)
        head = g.tied(self.table(g, "decoder")[0], "lm_head", s.tie_word_embeddings)[1]
        bias = g.weight("final_logits_bias").ravel() if g.has("final_logits_bias") else None
        gain = g.weight(f"decoder.layers.{s.decoder_layers - 1}.final_layer_norm.weight")
        return g.head(x, head, bias=bias, gain=gain)


@MODELS.register_module(Tasks.text_classification, module_name="bart")
@MODELS.register_module(Tasks.zero_shot_classification, module_name="bart")
@MODELS.register_module(Tasks.text_ranking, module_name="bart")
class BartClassifier(SequenceClassifier, BartLayers, EncoderModel):
    """The decoder reads the text again, one token behind, so both stacks fit in one graph with no cache."""

    Settings = ClassifierSettings
    settings: ClassifierSettings
    text_outputs = ("logits",)
    unused_weights = (*_COPIES, "*.version")

    def encode(self, g: Builder, tokens: Value) -> Value:
        """The decoder's state at each text's last end token."""
        s = self.settings
        causal = g.distance_bias(np.tile([[0], [0], [_HIDDEN]], s.decoder_attention_heads))
        x = self.decoder(g, g.previous(tokens, s.decoder_start_token_id), super().encode(g, tokens), causal)
        return g.last(x, s.eos_token_id)

    def outputs(self, g: Builder, hidden_states: Value) -> Mapping[str, Value]:
        g = g.at("classification_head", Role.SENSITIVE)
        return {"logits": g.linear(g.op("Tanh", g.linear(hidden_states, "dense", bias=True)), "out_proj", bias=True)}

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        if not all((end := self.settings.eos_token_id) in row["input_ids"] for row in rows):
            raise InputError(f"BART classifies a text at its end token, {end}, and this text has none.")
        return super().run_batch(rows)
