"""A rank's attention cache: the keys and values of its own heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from modelyard.errors import ModelError

GROWTH = 128  # positions that are added at a time


class Chunk(NamedTuple):
    """One sequence's part in a step."""

    sequence: int
    past: int  # how many of its cached positions count
    tokens: Sequence[int]
    wanted: int  # for how many of the last tokens logits are wanted


class Cache:
    """A tensor for each sequence, [layers, 2, heads, capacity, head size]. The parent keeps the lengths."""

    def __init__(self, empty: Any) -> None:
        self._empty = empty
        self._tensors: dict[int, Any] = {}

    def update(self, forks: Sequence[tuple[int, int]], live: set[int]) -> None:
        """Copy each fork's first sequence to its second, and forget all that are not `live`."""
        for parent, child in forks:
            self._tensors[child] = self._tensors.get(parent, self._empty).clone()
        self._tensors = {sequence: tensor for sequence, tensor in self._tensors.items() if sequence in live}

    def extended(self, chunk: Chunk) -> Any:
        """A view of the sequence's past, that ends with room for the chunk."""
        tensor, length = self._tensors.get(chunk.sequence, self._empty), chunk.past + len(chunk.tokens)
        *leading, capacity, size = tensor.shape
        if capacity < chunk.past:
            raise ModelError("The ranks were restarted while this request was under way. Send it again.")
        if capacity < length:
            self._tensors[chunk.sequence] = grown = tensor.new_empty(*leading, length + GROWTH, size)
            grown[..., :capacity, :] = tensor
        return self._tensors[chunk.sequence][..., :length, :]
