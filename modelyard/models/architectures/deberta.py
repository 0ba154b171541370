"""DeBERTa-v2 and v3: BERT whose attention also scores each token against its distance to the other."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt, field_validator

from modelyard.graphs import Activation, Builder, Value
from modelyard.graphs.graph import Array
from modelyard.models import Head, register_encoder
from modelyard.models.architectures.bert import Bert, BertSettings


class DebertaSettings(BertSettings):
    type_vocab_size: NonNegativeInt = 0
    layer_norm_eps: float = 1e-7
    position_biased_input: bool = True
    relative_attention: bool = False
    max_relative_positions: int = -1
    position_buckets: int = -1
    pos_att_type: list[Literal["c2p", "p2c"]] = []
    share_att_key: bool = False
    norm_rel_ebd: Literal["none", "layer_norm"] = "none"
    conv_kernel_size: NonNegativeInt = 0
    conv_groups: PositiveInt = 1
    conv_act: Activation | Literal["tanh"] = "tanh"
    pooler_hidden_act: Activation = "gelu"
    legacy: bool = True

    @field_validator("pos_att_type", mode="before")
    @classmethod
    def _listed(cls, kinds: Any) -> Any:
        return [kind.strip() for kind in kinds.lower().split("|")] if isinstance(kinds, str) else kinds or []

    def distance_rows(self) -> Array:
        """The row of the table of distances for each query's position less a key's, from the lowest to the highest."""
        longest, half = self.max_position_embeddings, self.position_buckets // 2
        reach = self.max_relative_positions if self.max_relative_positions > 0 else longest
        distances, span = np.arange(-longest, longest + 1), self.position_buckets if half > 0 else reach
        if half > 0:  # far ones share buckets on a log scale. Some lie on an edge, so round as torch does
            ratios = np.maximum(np.abs(distances), half).astype(np.float32) / half
            logs = np.log(ratios, dtype=np.float64).astype(np.float32) / np.float32(
                math.log(np.float32((reach - 1) / half))
            )
            far = (np.ceil(logs * (half - 1)).astype(int) + half) * np.sign(distances)
            distances = np.where(np.abs(distances) <= half, distances, far)
        return np.clip(distances + span, 0, 2 * span - 1)


@register_encoder("deberta-v2")
class Deberta(Bert):
    Settings = DebertaSettings
    settings: DebertaSettings
    weights_prefix = "deberta."
    unused_weights = (*Bert.unused_weights, "*_predictions.*", "embeddings.position_embeddings.*", "*._weight")

    def distance_scores(self, g: Builder, x: Value, table: Array, layer: str, rows: Array) -> Value:
        """Each token's product with the projected table's row for each other token: [texts, heads, length, length]."""
        heads, ints = self.settings.heads, x.graph.ints
        table = table @ g.weight(f"{layer}.weight").astype(np.float32).T + g.weight(f"{layer}.bias").astype(np.float32)
        by_head = g.constant(table.T.reshape(heads.count, heads.size, -1), layer)
        wanted = g.op("Gather", g.constant(rows), g.distances + len(rows) // 2)
        low, high = (g.op(op, g.op("Reshape", wanted, ints([-1]))) for op in ("ReduceMin", "ReduceMax"))
        x = g.op("Transpose", g.op("Reshape", g.padded(x), ints([0, 0, heads.count, heads.size])), perm=[0, 2, 1, 3])
        scores = g.op("MatMul", x, g.op("Slice", by_head, low, high + 1, ints([2])), width=None)
        shape = g.op("Concat", g.op("Shape", x, dtype=np.int64, end=3), ints([1]), axis=0)
        return g.op("GatherElements", scores, g.op("Expand", g.op("Sub", wanted, low), shape), axis=3)

    def disentangled(self, g: Builder, x: Value, table: Array | None) -> Value:
        s, rows, bias = self.settings, self.settings.distance_rows(), None
        q, k, v = (g.linear(x, f"{name}_proj", bias=True) for name in ("query", "key", "value"))
        own, scale = "" if s.share_att_key else "pos_", (s.heads.size * (1 + len(s.pos_att_type))) ** -0.5
        if table is not None and "c2p" in s.pos_att_type:
            bias = self.distance_scores(g, q, table, f"{own}key_proj", rows[::-1].copy())
        if table is not None and "p2c" in s.pos_att_type:
            scores = g.op("Transpose", self.distance_scores(g, k, table, f"{own}query_proj", rows), perm=[0, 1, 3, 2])
            bias = bias + scores if bias else scores
        return g.attention(q, k, v, heads=replace(s.heads, scale=scale), bias=bias and bias * scale)

    def convolution(self, g: Builder, x: Value) -> Value:
        s, (weight, bias) = self.settings, (g.constant(g.weight(f"conv.{kind}"), kind) for kind in ("weight", "bias"))
        x, pads = g.op("Transpose", g.padded(x), perm=[0, 2, 1]), [(s.conv_kernel_size - 1) // 2] * 2
        x = g.packed(g.op("Transpose", g.op("Conv", x, weight, bias, pads=pads, group=s.conv_groups), perm=[0, 2, 1]))
        return g.op("Tanh", x) if s.conv_act == "tanh" else g.activation(x, s.conv_act)

    def distance_table(self, g: Builder) -> Array:
        table = g.weight("rel_embeddings.weight").astype(np.float32)
        if self.settings.norm_rel_ebd == "none":
            return table
        gain, shift = (g.weight(f"LayerNorm.{kind}").astype(np.float32) for kind in ("weight", "bias"))
        spread = np.sqrt(table.var(axis=1, keepdims=True) + self.settings.layer_norm_eps)
        normed: Array = (table - table.mean(axis=1, keepdims=True)) / spread * gain + shift
        return normed

    def positions(self, g: Builder) -> Value | None:
        return g.positions if self.settings.position_biased_input else None

    def encode(self, g: Builder, tokens: Value) -> Value:
        s, epsilon = self.settings, self.settings.layer_norm_eps
        x = embedded = self.embed(g.at("embeddings"), tokens)
        table = self.distance_table(g.at("encoder")) if s.relative_attention else None
        for layer in range(s.num_hidden_layers):
            block = g.at(f"encoder.layer.{layer}")
            attended = self.disentangled(block.at("attention.self"), x, table)
            x = x + block.linear(attended, "attention.output.dense", bias=True)
            x = block.layer_norm(x, "attention.output.LayerNorm", epsilon)
            x = block.layer_norm(x + self.mlp(block, x), "output.LayerNorm", epsilon)
            if layer == 0 and s.conv_kernel_size:
                x = g.layer_norm(
                    x + self.convolution(g.at("encoder.conv"), embedded), "encoder.conv.LayerNorm", epsilon
                )
        return x

    @property
    def sequence_head(self) -> Head:
        return Head("classifier", "pooler.dense", self.settings.pooler_hidden_act)

    @property
    def mask_head(self) -> Head:
        head, name = super().mask_head, "lm_predictions.lm_head"
        newer = head._replace(output=name, dense=f"{name}.dense", norm=f"{name}.LayerNorm", bias=None)
        return head if self.settings.legacy else newer
