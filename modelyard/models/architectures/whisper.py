"""Whisper, in every size, and its English-only and distilled forms."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import PositiveInt

from modelyard.generation.decoder import Feed, Logits
from modelyard.graphs import Activation, Builder, Heads, Linear, Role, Value
from modelyard.graphs.batch import FrameBatch, SingleBatch, decoder_batch
from modelyard.graphs.graph import Array, Graph
from modelyard.graphs.native.blocks import read_keys
from modelyard.graphs.precision import Target
from modelyard.models import Settings
from modelyard.models.backends.onnx.cross_decoder import CrossDecoder
from modelyard.models.backends.onnx.graph_generator import GraphGenerator, output_logits
from modelyard.models.backends.onnx.graph_model import ExportOptions, GraphRecipe
from modelyard.models.backends.onnx.paged_decoder import PagedDecoder
from modelyard.models.protocols import SpeechGenerator, check_finite
from modelyard.models.weights import Weights
from modelyard.registry import MODELS
from modelyard.runtime.buffers import Buffer
from modelyard.runtime.session import Session
from modelyard.tasks import Tasks

_EPSILON = 1e-5
_ONE_THREAD = 2**18  # multiplications: OpenBLAS shares a larger product out

_Reading = tuple[Logits, Array, list[Array]]
"""Of one pass over known tokens: the logits, the queries to the encoder, and the keys of each aligned head."""


class WhisperSettings(Settings):
    vocab_size: PositiveInt = 51_865
    num_mel_bins: PositiveInt = 80
    d_model: PositiveInt = 384
    encoder_layers: PositiveInt = 4
    encoder_attention_heads: PositiveInt = 6
    decoder_layers: PositiveInt = 4
    decoder_attention_heads: PositiveInt = 6
    max_source_positions: PositiveInt = 1500
    max_target_positions: PositiveInt = 448
    activation_function: Activation = "gelu"
    scale_embedding: Literal[False] = False
    tie_word_embeddings: bool = True
    median_filter_width: PositiveInt = 7

    @property
    def encoder_heads(self) -> Heads:
        return Heads(self.encoder_attention_heads, self.d_model // self.encoder_attention_heads)

    @property
    def decoder_heads(self) -> Heads:
        return Heads(self.decoder_attention_heads, self.d_model // self.decoder_attention_heads)


@MODELS.register_module(Tasks.auto_speech_recognition, module_name="whisper")
class Whisper(SpeechGenerator, GraphGenerator):
    """A request's context is a window's `hidden_states`.

    The keys and values that the decoder reads are 2 x layers times as large, so they have a graph of their own, which
    writes them straight into the cache.
    """

    Settings = WhisperSettings
    settings: WhisperSettings
    weights_prefix = "model."
    graph_names: ClassVar[tuple[str, ...]] = ("encoder", "memory", "decoder")
    own_generation_keys = ("forced_decoder_ids",)

    @property
    def max_positions(self) -> int:
        return self.settings.max_target_positions

    def mlp(self, g: Builder, x: Value) -> Value:
        x = g.linear(g.layer_norm(x, "final_layer_norm", _EPSILON), "fc1", bias=True)
        return g.linear(g.activation(x, self.settings.activation_function), "fc2", bias=True)

    def self_attention(self, g: Builder, x: Value, heads: Heads) -> Value:
        x = g.layer_norm(x, "self_attn_layer_norm", _EPSILON)
        g = g.at("self_attn")
        x = g.attention(g.linear(x, "q_proj", _keys(g, "k_proj"), "v_proj", bias=True), heads=heads)
        return g.linear(x, "out_proj", bias=True)

    def encode(self, g: Builder, features: Value, positions: Value | None = None) -> Value:
        s, g = self.settings, g.at("encoder")
        x = features
        for name, stride in (("conv1", 1), ("conv2", 2)):
            weight, bias = (g.constant(g.weight(f"{name}.{kind}"), name) for kind in ("weight", "bias"))
            x = g.activation(g.op("Conv", x.cast(weight.dtype), weight, bias, pads=[1, 1], strides=[stride]), "gelu")
        places = g.embed(positions, "embed_positions") if positions else g.constant(g.weight("embed_positions.weight"))
        x = g.op("Flatten", g.op("Transpose", x, perm=[0, 2, 1], width=s.d_model) + places, axis=2)
        for layer in range(s.encoder_layers):
            x = x + self.self_attention(g.at(f"layers.{layer}"), x, s.encoder_heads)
            x = x + self.mlp(g.at(f"layers.{layer}"), x)
        return g.layer_norm(x, "layer_norm", _EPSILON)

    def memory(self, g: Builder, encoded: Value) -> dict[str, Value]:
        """Each layer's keys and values, under the names of the decoder's inputs."""
        states = {}
        for layer in range(self.settings.decoder_layers):
            inner = g.at(f"decoder.layers.{layer}.encoder_attn")
            states[f"cross.{layer}.key"] = inner.linear(encoded, "k_proj")
            states[f"cross.{layer}.value"] = inner.linear(encoded, "v_proj", bias=True)
        return states

    def decode(self, g: Builder, tokens: Value) -> tuple[Value, list[Value]]:
        """The logits, and each layer's queries to the encoder."""
        s, queries = self.settings, []
        embedding, head = g.tied("decoder.embed_tokens", "proj_out", s.tie_word_embeddings)
        x = g.embed(tokens, embedding, rows=s.vocab_size)
        x = x + g.embed(g.positions, "decoder.embed_positions", rows=s.max_target_positions)
        for layer in range(s.decoder_layers):
            inner = g.at(f"decoder.layers.{layer}")
            x = x + self.self_attention(inner, x, s.decoder_heads)
            normed = inner.layer_norm(x, "encoder_attn_layer_norm", _EPSILON)
            queries.append(inner.linear(normed, "encoder_attn.q_proj", bias=True))
            heard = inner.cross_attention(queries[-1], heads=s.decoder_heads, length=s.max_source_positions)
            x = x + inner.linear(heard, "encoder_attn.out_proj", bias=True)
            x = x + self.mlp(inner, x)
        x = g.layer_norm(x, "decoder.layer_norm", _EPSILON)
        return g.head(x, head, gain=g.weight("decoder.layer_norm.weight")), queries

    def recipes(self, options: ExportOptions) -> Mapping[str, GraphRecipe]:
        s, frames, heads = self.settings, self.settings.max_source_positions, self.settings.decoder_heads

        def windows(graph: Graph, target: Target) -> tuple[FrameBatch, int | str]:
            """A native graph takes one window, which may leave frames out. A portable one takes whole windows."""
            return (SingleBatch(graph), "frames") if target.kernels == "native" else (FrameBatch(graph, frames), frames)

        def encoder(graph: Graph, weights: Weights, target: Target) -> None:
            (batch, length), whole = windows(graph, target), target.kernels != "native"
            features = graph.input(
                "input_features", np.float32, ["batch", s.num_mel_bins, 2 * frames if whole else "steps"]
            )
            positions = None if whole else graph.input("positions", np.int64, [length])
            encoded = self.encode(Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND), features, positions)
            graph.output("hidden_states", batch.pad(encoded), ["batch", length, s.d_model])

        def memory(graph: Graph, weights: Weights, target: Target) -> None:
            batch, length = windows(graph, target)
            g = Builder(batch, weights, target).at(role=Role.COMPUTE_BOUND)
            encoded = graph.input("hidden_states", target.dtype(), ["batch", length, s.d_model])
            shape = graph.ints([*((-1, frames) if length == frames else (1, -1)), heads.count, heads.size])
            for name, x in self.memory(g, graph.op("Flatten", encoded, axis=2, width=s.d_model)).items():
                by_head = graph.op(
                    "Transpose", graph.op("Reshape", x.cast(target.cache_dtype), shape), perm=[0, 2, 1, 3]
                )
                graph.output(name, by_head, ["batch", heads.count, length, heads.size])

        def decoder(graph: Graph, weights: Weights, target: Target) -> None:
            batch = decoder_batch(graph, target)
            logits, queries = self.decode(Builder(batch, weights, target), batch.tokens)
            output_logits(logits)
            graph.output("cross_queries", graph.op("Concat", *queries, axis=1), ["tokens", len(queries) * s.d_model])

        return {"encoder": encoder, "memory": memory, "decoder": decoder}

    def hidden_states(self, features: Array) -> Array:
        return self.brief_states(features, np.arange(self.settings.max_source_positions))

    def brief_states(self, features: Array, positions: Array) -> Array:
        feeds = {"input_features": features[None]}
        if self.kernels == "native":  # every frame of padding has the same features, so any of them will do
            feeds = {"input_features": features[None, :, : 2 * len(positions)], "positions": positions}
        (states,) = self._session("encoder").run(feeds)
        check_finite(states)
        encoded: Array = states[0]
        return encoded

    def alignment(self, hidden_states: Array, tokens: Sequence[int]) -> tuple[Array, Logits]:
        heads, read = self.settings.decoder_heads, self._read_paged if self.kernels == "native" else self._read_whole
        logits, queries, keys = read(hidden_states, tokens)
        queries = queries.reshape(len(tokens), -1, heads.count, heads.size).astype(np.float32) * heads.score_scale
        pairs = zip(self._aligned, keys, strict=True)
        return np.stack([_scores(queries[:, layer, head], own) for (layer, head), own in pairs]), logits

    def logits_in_parts(self, hidden_states: Array, token: int, parts: Sequence[range]) -> Logits:
        if self.kernels != "native":  # a portable graph attends to whole windows alone
            return super().logits_in_parts(hidden_states, token, parts)
        [cross] = _encode(self._session("memory"), [hidden_states])

        def encode(sources: Sequence[range]) -> Iterator[list[Array]]:
            return ([tensor[:, part.start : part.stop] for tensor in cross] for part in sources)

        decoder = PagedDecoder(self._session("decoder"), self._budget, encode)
        return decoder.step([Feed(slot, [token], 1) for slot in decoder.open(parts)])

    def _read_paged(self, hidden_states: Array, tokens: Sequence[int]) -> _Reading:
        """The engine has just decoded this window, so as a rule it still holds the window's keys and values."""
        heads, dtype = self.settings.decoder_heads, self._session("memory").outputs["cross.0.key"].dtype
        queries = np.empty((len(tokens), self._session("decoder").outputs["cross_queries"].shape[1]), np.float32)
        with self.engine.between_steps() as shared:
            held = isinstance(shared, PagedDecoder) and shared.can_reread(hidden_states, len(tokens))
            decoder: Any = shared if held else self.new_decoder()
            [slot] = decoder.open([hidden_states])
            try:
                logits = decoder.step([Feed(slot, tokens, len(tokens))], {"cross_queries": queries})
                cache = decoder.lanes[0].pool.array
                keys = [read_keys(cache, slot.source.blocks, heads, dtype, *each) for each in self._aligned]
            finally:
                decoder.release(slot)
        return logits, queries, [own[: len(hidden_states)] for own in keys]

    def _read_whole(self, hidden_states: Array, tokens: Sequence[int]) -> _Reading:
        memory, session = self._session("memory"), self._session("decoder")
        cross = dict(zip(memory.outputs, memory.run({"hidden_states": hidden_states[None]}), strict=True))
        feeds = {**cross, "input_ids": np.array([tokens], np.int64)}
        for name, (dtype, shape) in session.inputs.items():
            if name.startswith("past."):
                feeds[name] = np.zeros((1, shape[1], len(tokens), shape[3]), dtype)
        feeds["past_lengths"] = feeds["source_indices"] = np.zeros(1, np.int32)
        feeds["input_lengths"] = feeds["logit_counts"] = np.array([len(tokens)], np.int32)
        logits, queries = session.run(feeds, ["logits", "cross_queries"])
        return logits, queries, [cross[f"cross.{layer}.key"][0, head] for layer, head in self._aligned]

    @property
    def _aligned(self) -> list[tuple[int, int]]:
        """The heads that follow the speech. A distilled model may list its teacher's; then the upper layers serve."""
        s = self.settings
        every = [(layer, head) for layer in range(s.decoder_layers) for head in range(s.decoder_attention_heads)]
        listed = [(layer, head) for layer, head in self.generation_config.get("alignment_heads") or ()]
        return listed if listed and set(listed) <= set(every) else every[len(every) // 2 :]

    def new_decoder(self) -> CrossDecoder | PagedDecoder:
        memory, decoder = self._session("memory"), self._session("decoder")
        if self.kernels == "native":
            return PagedDecoder(decoder, self._budget, functools.partial(_encode, memory))
        return CrossDecoder(decoder, self._budget, functools.partial(_fill, memory))


def _keys(g: Builder, name: str) -> Linear:
    """Keys alone have no bias."""
    return Linear(name, g.weight(f"{name}.weight"))


def _scores(queries: Array, keys: Array) -> Array:
    """In small products, since a large one would wake NumPy's threads, which then spin beside the model's."""
    queries, keys, step = np.ascontiguousarray(queries), keys.astype(np.float32), max(_ONE_THREAD // queries.size, 1)
    return np.concatenate([queries @ keys[start : start + step].T for start in range(0, len(keys), step)], axis=1)


def _encode(memory: Session, sources: Sequence[Array]) -> Iterator[list[Array]]:
    for hidden_states in sources:
        yield [tensor[0] for tensor in memory.run({"hidden_states": hidden_states[None]})]


def _fill(memory: Session, cross: Buffer, sources: Mapping[int, Any]) -> None:
    for row, hidden_states in sources.items():
        binding = memory.bind()
        for tensor, name in enumerate(memory.outputs):
            binding.output(name, cross.view(tensor, 1, row))
        binding.run({"hidden_states": hidden_states[None]})
