"""Many inputs in one call: what counts as one, and how one item's failure travels beside the others' results."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelyard.errors import ModelyardError, PipelineError
from modelyard.preprocessors.text.preprocessor import is_conversation
from modelyard.runtime import cancellation

_SINGLE = (str, bytes, bytearray, memoryview, os.PathLike, Mapping, tuple, np.ndarray, io.RawIOBase, io.BufferedIOBase)


def is_one_input(inputs: object) -> bool:
    """Text, bytes, a path, a mapping, a tuple, an array, a binary file, a conversation, and what cannot be iterated."""
    if isinstance(inputs, _SINGLE) or hasattr(inputs, "__dlpack__") or is_conversation(inputs):
        return True
    if hasattr(inputs, "read") and isinstance(mode := getattr(inputs, "mode", None), str):  # a wrapper of a file
        return "b" in mode
    return not isinstance(inputs, Iterable) and not (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__"))


class Reader:
    """Iterates many inputs. If their source breaks, it ends there, so that the items read ahead still get results."""

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        inputs = self._inputs
        try:
            # A map-style data set need not raise IndexError past its end. And `yield from` would close a user's file.
            for item in inputs if isinstance(inputs, Iterable) else map(inputs.__getitem__, range(len(inputs))):  # noqa: UP028
                yield item
        except Exception as error:
            self._error = error

    def check(self) -> None:
        if self._error:
            raise self._error


@dataclass(frozen=True)
class Failure:
    """Stands in for an item from the stage where it failed to the end."""

    error: Exception

    def at(self, index: int | None) -> ModelyardError:
        """The error for the item in that place. It is a copy, since one failure may hit a whole batch."""
        error = self.error
        if isinstance(error, ModelyardError):
            placed = type(error).__new__(type(error), *error.args)  # a subclass's constructor may take anything
            vars(placed).update(vars(error))
            placed.__traceback__ = error.__traceback__
            placed.__cause__ = error.__cause__
        else:
            placed = PipelineError(f"{type(error).__name__}: {error}")
            placed.__cause__ = error
        placed.index = index
        return placed


def attempt(stage: Callable[..., Any], item: Any, /, **options: Any) -> Any:
    """Run one stage, unless an earlier one failed or the caller has gone."""
    cancellation.check()
    if isinstance(item, Failure):
        return item
    try:
        return stage(item, **options)
    except Exception as error:
        return Failure(error)


def unwrap(item: Any, index: int | None = None) -> Any:
    """The item, unless it failed. A hook's own exception keeps its type, and is told the index in a note."""
    if not isinstance(item, Failure):
        return item
    if index is not None:
        if isinstance(item.error, ModelyardError):
            raise item.at(index)
        item.error.add_note(f"It was raised for input {index}.")
    raise item.error
