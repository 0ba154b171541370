"""Where keys and values lie in a block of the attention cache. `kernels/c/attention.h` draws it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from modelyard.graphs.graph import Array
from modelyard.graphs.heads import Heads

POSITIONS = 16  # of a block
_FEATURES = 16  # of a vector

# The lanes' prefixes: for all of a sequence's keys and values, for those within a window, and for its state.
WHOLE, WINDOW, STATE = "", "window_", "state_"


def layer_bytes(heads: int, size: int, dtype: DTypeLike) -> int:
    """What one layer takes of each block."""
    return 2 * heads * (size + -size % _FEATURES) * POSITIONS * np.dtype(dtype).itemsize


def write_layers(cache: Array, blocks: Sequence[int], tensors: Sequence[Array] | Array) -> None:
    """Store each layer's keys and then its values, all [heads, positions, size], in some rows of the cache."""
    heads, length, size = tensors[0].shape
    stride = layer_bytes(heads, size, tensors[0].dtype)
    padding = [(0, 0), (0, -length % POSITIONS), (0, -size % _FEATURES)]
    for number, tensor in enumerate(tensors):
        layer, is_value = divmod(number, 2)
        by_block = np.pad(tensor, padding).reshape(heads, len(blocks), POSITIONS, -1, _FEATURES)
        arranged = by_block.transpose(1, 0, 3, 2, 4) if is_value else by_block.transpose(1, 0, 3, 4, 2)
        part = cache[:, layer * stride : (layer + 1) * stride].view(tensor.dtype)
        part.reshape(len(cache), heads, 2, *arranged.shape[2:])[blocks, :, is_value] = arranged


def read_keys(cache: Array, blocks: Sequence[int], heads: Heads, dtype: DTypeLike, layer: int, head: int) -> Array:
    """One head's keys, [positions, size], as `write_layers` stored them. The last block's padding comes with them."""
    stride = layer_bytes(heads.count, heads.size, dtype)
    part = cache[:, layer * stride : (layer + 1) * stride].view(dtype)
    by_block = part.reshape(len(cache), heads.count, 2, -1, POSITIONS)[blocks, head, 0, : heads.size]
    keys: Array = by_block.transpose(0, 2, 1).reshape(-1, heads.size)
    return keys
