"""Joins preprocessed items into batches, and splits a batch's outputs again."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from modelyard.errors import PipelineError


def collate(items: Sequence[Any], padding: Mapping[str, Any], fill: Any = None) -> Any:
    """Arrays are joined along their first axis, within mappings and tuples too. Anything else becomes a list."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in items], padding, padding.get(key)) for key in first}
    if isinstance(first, tuple):
        return _like(first, [collate(parts, padding) for parts in zip(*items, strict=True)])
    if not isinstance(first, np.ndarray):
        return list(items)
    if odd := [item.shape for item in items if item.shape[:1] != (1,)]:
        raise PipelineError(f"To be batched, preprocessed arrays need a leading axis of 1. One is {odd[0]}.")
    if fill is None:
        return np.concatenate(items)
    batch = np.full((len(items), *np.max([item.shape[1:] for item in items], axis=0).astype(int)), fill, first.dtype)
    for row, item in enumerate(items):
        batch[row : row + 1][tuple(slice(length) for length in item.shape)] = item
    return batch


def split(outputs: Any, count: int) -> list[Any]:
    """Each item's share: arrays keep a leading axis of 1, lists give one element, and other values go to all."""
    if not (isinstance(outputs, list) or any(map(_has_rows, _leaves(outputs)))):
        raise PipelineError("For a batch, forward must return arrays or lists with a row for each item.")
    return _split(outputs, count)


def _split(outputs: Any, count: int) -> list[Any]:
    if isinstance(outputs, list) and len(outputs) == count:
        return outputs
    if isinstance(outputs, Mapping):
        shares = {key: _split(value, count) for key, value in outputs.items()}
        return [{key: share[row] for key, share in shares.items()} for row in range(count)]
    if isinstance(outputs, tuple):
        parts = [_split(part, count) for part in outputs]
        return [_like(outputs, [part[row] for part in parts]) for row in range(count)]
    if not _has_rows(outputs):
        return [outputs] * count
    if len(outputs) != count:
        raise PipelineError(f"forward returned {len(outputs)} rows for a batch of {count}.")
    # A copy, or one result that is kept would keep its whole batch in memory.
    return [copy.copy(outputs[row : row + 1]) for row in range(count)]


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    else:
        yield value


def _like(original: tuple[Any, ...], parts: list[Any]) -> Any:
    """A tuple of the same kind, so that a NamedTuple keeps its names."""
    return getattr(original, "_make", tuple)(parts)


def layout(item: Any, padding: Mapping[str, Any], padded: bool = False) -> Hashable:
    """Items of equal layout can share a batch."""
    if isinstance(item, Mapping):
        return frozenset((key, layout(value, padding, key in padding)) for key, value in item.items())
    if isinstance(item, tuple):
        return tuple(layout(part, padding) for part in item)
    return (item.dtype, item.ndim if padded else item.shape) if isinstance(item, np.ndarray) else None


def size(item: Any) -> int:
    return sum(leaf.size for leaf in _leaves(item) if isinstance(leaf, np.ndarray))
