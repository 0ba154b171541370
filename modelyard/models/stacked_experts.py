"""transformers 5 and PEFT may save a layer's experts in two stacks. These are read as a matrix for each expert."""

import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from modelyard.errors import ModelError
from modelyard.graphs.graph import Array

Reader = Callable[[], Array]
Readers = dict[str, Reader]

LAYOUTS = {
    "mixtral": ("block_sparse_moe", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}),
    "qwen3_moe": ("mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}),
}
"""In the published checkpoints: the name of the block that holds the experts, and of the matrices in each stack."""

_STACK = re.compile(r"(.+)\.mlp\.experts\.(gate_up_proj|down_proj)")
_ROUTER = re.compile(r"(?:.*\.)?layers\.\d+\.(?:mlp|block_sparse_moe)\.gate\.weight")


class Stacks:
    """For one checkpoint. Experts are read in turn, so only the last stack and its factors are kept."""

    def __init__(self, readers: Readers, config: Mapping[str, Any]) -> None:
        self._readers = readers
        self._block, self._matrices = LAYOUTS.get(str(config.get("model_type")), ("mlp", {}))
        self._stack, self._factor = (functools.lru_cache(count)(operator.call) for count in (1, 2))

    def unstacked(self) -> Readers:
        readers = Readers()
        for name, read in self._readers.items():
            if parts := list(self._parts(name)):
                for matrix, *place in parts:
                    readers[f"{matrix}.weight"] = functools.partial(self._matrix, name, read, *place)
            else:
                readers[name.replace(".mlp.", f".{self._block}.")] = read
        return readers

    def factors(self, module: str, factors: Readers) -> dict[str, Readers]:
        """An adapter's factors for each matrix that `module` holds."""
        cuts = {"lora_A": self._down, "lora_B": self._up}
        return {
            matrix: {key: functools.partial(cuts[key], read, *place) for key, read in factors.items() if key in cuts}
            for matrix, *place in self._parts(module)
        } or {module: factors}

    @functools.cached_property
    def _count(self) -> int:
        router = next(filter(_ROUTER.fullmatch, self._readers), None)
        return len(self._readers[router]()) if router else 0

    def _parts(self, name: str) -> Iterator[tuple[str, int, int, int]]:
        """Each matrix's name and expert, and which of how many equal parts of that expert's rows it is."""
        if (match := _STACK.fullmatch(name)) and (matrices := self._matrices.get(match[2])):
            for expert in range(self._count):
                for part, matrix in enumerate(matrices):
                    yield f"{match[1]}.{self._block}.experts.{expert}.{matrix}", expert, part, len(matrices)

    def _matrix(self, name: str, read: Reader, expert: int, part: int, parts: int) -> Array:
        if (stack := self._stack(read)).ndim != 3 or len(stack) != self._count:
            raise ModelError(f"{name} has the shape {list(stack.shape)}, where the router has {self._count} experts.")
        return _rows(stack[expert], part, parts)

    def _down(self, read: Reader, expert: int, part: int, parts: int) -> Array:
        """From [experts x rank, in]."""
        return _rows(self._factor(read), expert, self._count)

    def _up(self, read: Reader, expert: int, part: int, parts: int) -> Array:
        """From [out, rank x experts]."""
        return _rows(self._factor(read)[:, expert :: self._count], part, parts)


def _rows(array: Array, part: int, parts: int) -> Array:
    return np.asarray(array[part * len(array) // parts : (part + 1) * len(array) // parts])
