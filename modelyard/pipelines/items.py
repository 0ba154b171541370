"""Many inputs in one call: what counts as one, and how one item's failure travels beside the others' results."""

import copy
import io
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelyard.errors import ModelyardError, PipelineError

_SINGLE = (str, bytes, bytearray, memoryview, os.PathLike, Mapping, tuple, np.ndarray, io.RawIOBase, io.BufferedIOBase)


def is_one_input(inputs: object) -> bool:
    """Text, bytes, a path, a mapping, a tuple, an array or a binary file, and whatever cannot be iterated."""
    if isinstance(inputs, _SINGLE) or hasattr(inputs, "__dlpack__") or "b" in str(getattr(inputs, "mode", "")):
        return True
    return not isinstance(inputs, Iterable) and not (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__"))


@dataclass(frozen=True)
class Failure:
    """Stands in for an item from the stage where it failed to the end."""

    error: Exception

    def at(self, index: int | None) -> ModelyardError:
        """The error for the item in that place. It is a copy, since one failure may hit a whole batch."""
        error = self.error
        if isinstance(error, ModelyardError):
            placed = copy.copy(error).with_traceback(error.__traceback__)
            placed.__cause__ = error.__cause__
        else:
            placed = PipelineError(f"{type(error).__name__}: {error}")
            placed.__cause__ = error
        placed.index = index
        return placed


def attempt(stage: Callable[..., Any], item: Any, /, **options: Any) -> Any:
    if isinstance(item, Failure):
        return item
    try:
        return stage(item, **options)
    except Exception as error:
        return Failure(error)
