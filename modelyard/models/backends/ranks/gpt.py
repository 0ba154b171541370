"""One rank's share of GPT-2 or GPT-3, split as in Megatron. Only ranks import this.

A layer's first product is split by its outputs (heads, or MLP features), and its second by its inputs, so a block needs
two sums across the ranks. The vocabulary is split by rows, and each rank answers with its own logits.

The sums are plain collectives. `parallelize_module` makes the same ones, but DTensor's dispatch costs too much beside
products of one token.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from modelyard.errors import ModelError
from modelyard.models.backends.ranks.rank_decoder import Cache, Chunk

_tanh_gelu = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class Block(NamedTuple):
    attention_norm: Affine
    qkv: Affine
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine


class ShardedGPT:
    """`weights` has GPT-2's names and layout. They are read whole, one at a time, and only a share is kept."""

    def __init__(self, weights: Mapping[str, Any], settings: Any, device: str, precision: str) -> None:
        self._settings, self._device = settings, device
        self._dtype = torch.float16 if precision == "fp16" else torch.float32
        self._heads = settings.n_head // dist.get_world_size()
        self._blocks = [self._read_block(weights, f"h.{layer}") for layer in range(settings.n_layer)]
        self._last_norm = self._read_norm(weights, "ln_f")
        self._positions = self._keep(self._read(weights, "wpe.weight", None, settings.n_embd))
        if len(self._positions) < settings.n_positions:
            raise ModelError(
                f"The weights have {len(self._positions)} positions, and config.json {settings.n_positions}."
            )

        names = ["wte.weight", "lm_head.weight"]
        if settings.tie_word_embeddings:  # either stands in for one that is not stored
            names = [name for name in names if name in weights] or names
        tables = []
        self._vocabulary_size: int | None = None
        for name in names:
            whole = self._read(weights, name, self._vocabulary_size, settings.n_embd)
            self._vocabulary_size = len(whole)
            tables.append(self._keep(whole[_share(len(whole))]))
        self._first_token = _share(len(whole)).start
        self._embedding, self._head = tables[0], tables[-1]
        self._cache = self._new_cache()

    def vocabulary_size(self) -> int | None:
        return self._vocabulary_size

    def step(self, forks: Sequence[tuple[int, int]], live: set[int], chunks: Sequence[Chunk]) -> Any:
        """This rank's columns of the wanted logits."""
        self._cache.update(forks, live)
        return self._forward(self._cache, chunks)

    def score(self, tokens: Sequence[int]) -> Any:
        """The same after each token of one sequence, apart from those under way."""
        return self._forward(self._new_cache(), [Chunk(0, 0, tokens, len(tokens))])

    def _attention(self, x: Tensor, layer: int, pasts: Sequence[Tensor], counts: list[int]) -> Tensor:
        block, scale = self._blocks[layer], self._settings.attention_scale(layer)
        qkv = F.linear(x, *block.qkv).view(len(x), 3, self._heads, -1).permute(1, 2, 0, 3)  # [3, heads, tokens, size]
        mixed = []
        for own, past in zip(qkv.split(counts, dim=2), pasts, strict=True):
            count, length = own.shape[2], past.shape[3]
            past[layer, :, :, -count:] = own[1:]
            seen = x.new_ones(count, length, dtype=torch.bool).tril(length - count) if count > 1 else None
            keys, values = past[layer, :, None]
            mixed.append(F.scaled_dot_product_attention(own[:1], keys, values, seen, scale=scale)[0])
        return _summed(torch.cat(mixed, dim=1).transpose(0, 1).flatten(1), block.attention_out)

    def _mlp(self, x: Tensor, block: Block) -> Tensor:
        return _summed(_ACTIVATIONS[self._settings.activation_function](F.linear(x, *block.mlp_in)), block.mlp_out)

    def _embed(self, tokens: Tensor) -> Tensor:
        rows = tokens - self._first_token
        held = rows.clamp(0, len(self._embedding) - 1)
        x = self._embedding[held] * (rows == held)[:, None]
        dist.all_reduce(x)
        return x

    def _forward(self, cache: Cache, chunks: Sequence[Chunk]) -> Any:
        """Values are [tokens, width], with the tokens of all chunks end to end."""
        counts = [len(chunk.tokens) for chunk in chunks]
        pasts = [cache.extended(chunk) for chunk in chunks]
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [chunk.past + offset for chunk in chunks for offset in range(len(chunk.tokens))]
        x = self._embed(torch.tensor(tokens, device=self._device)) + self._positions[positions]
        for layer, block in enumerate(self._blocks):
            x = x + self._attention(self._norm(x, block.attention_norm), layer, pasts, counts)
            x = x + self._mlp(self._norm(x, block.mlp_norm), block)
        wanted = [own[len(own) - chunk.wanted :] for own, chunk in zip(x.split(counts), chunks, strict=True)]
        return F.linear(self._norm(torch.cat(wanted), self._last_norm), self._head).float().cpu().numpy()

    def _norm(self, x: Tensor, norm: Affine) -> Tensor:
        return F.layer_norm(x, x.shape[1:], *norm, self._settings.layer_norm_epsilon)

    def _new_cache(self) -> Cache:
        s = self._settings
        return Cache(self._positions.new_empty(s.n_layer, 2, self._heads, 0, s.n_embd // s.n_head))

    def _read_block(self, weights: Mapping[str, Any], path: str) -> Block:
        width = self._settings.n_embd
        inner = len(self._read(weights, f"{path}.mlp.c_fc.bias", None))

        def by_outputs(name: str, parts: int, size: int) -> Affine:
            weight = self._read(weights, f"{path}.{name}.weight", width, parts * size).T
            bias = self._read(weights, f"{path}.{name}.bias", parts * size)
            rows = np.arange(parts * size).reshape(parts, size)[:, _share(size)].ravel()
            return Affine(self._keep(weight[rows]), self._keep(bias[rows]))

        def by_inputs(name: str, size: int) -> Affine:
            weight = self._read(weights, f"{path}.{name}.weight", size, width)[_share(size)].T
            return Affine(self._keep(weight), self._keep(self._read(weights, f"{path}.{name}.bias", width)))

        return Block(
            self._read_norm(weights, f"{path}.ln_1"),
            by_outputs("attn.c_attn", 3, width),
            by_inputs("attn.c_proj", width),
            self._read_norm(weights, f"{path}.ln_2"),
            by_outputs("mlp.c_fc", 1, inner),
            by_inputs("mlp.c_proj", inner),
        )

    def _read_norm(self, weights: Mapping[str, Any], name: str) -> Affine:
        return Affine(
            *(self._keep(self._read(weights, f"{name}.{part}", self._settings.n_embd)) for part in Affine._fields)
        )

    def _read(self, weights: Mapping[str, Any], name: str, *shape: int | None) -> Any:
        """None in `shape` allows any size."""
        array = weights[name]
        if array.ndim != len(shape) or any(
            size not in (None, found) for size, found in zip(shape, array.shape, strict=True)
        ):
            raise ModelError(f"{name} has the shape {list(array.shape)}, which does not match config.json.")
        return array

    def _keep(self, array: Any) -> Tensor:
        """A copy, since a view would keep the whole tensor in memory."""
        return torch.from_numpy(np.array(array, np.float32, order="C")).to(self._device, self._dtype)


def _share(size: int) -> slice:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return slice(size * rank // ranks, size * (rank + 1) // ranks)


def _summed(x: Tensor, layer: Affine) -> Tensor:
    """A layer that is split by its inputs. Its bias counts once."""
    partial_sum = F.linear(x, layer.weight)
    dist.all_reduce(partial_sum)
    return partial_sum + layer.bias
