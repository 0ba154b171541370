"""A foreign graph's inputs and outputs, and the check of what a user feeds it."""

import functools
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from modelyard.errors import InputError, suggest
from modelyard.hub.onnx_files import Outline

# For each kind of input, the kinds of plain Python value that may stand for it.
_CONVERTIBLE = {"b": "b", "i": "iub", "u": "iub", "f": "fiu"}


class Slot(NamedTuple):
    """One input or output."""

    name: str
    kind: str  # as ONNX writes it, but with NumPy's names: "float32", "sequence(map(int64, float32))"
    dtype: np.dtype[Any] | None  # None where it is not a tensor
    shape: tuple[int | str, ...] | None  # a free axis is a name or "?". None where even the rank is free
    optional: bool

    @property
    def has_rows(self) -> bool:
        """Whether its first axis may have any length."""
        if self.dtype is None:
            return self.kind.startswith("sequence(map(")  # a classifier's probabilities, a map for each row
        return self.shape is None or (bool(self.shape) and isinstance(self.shape[0], str))

    def __str__(self) -> str:
        shape = "" if self.dtype is None else "[...]" if self.shape is None else _axes(self.shape)
        return f"{self.name}: {self.kind}{shape}{' (optional)' * self.optional}"


class Signature:
    def __init__(self, name: str, outline: Outline) -> None:
        self.name = name
        self.inputs = {port.name: _slot(port, port.name in outline.defaults) for port in outline.inputs}
        self.outputs = {port.name: _slot(port, False) for port in outline.outputs}
        self._required = [name for name, slot in self.inputs.items() if not slot.optional]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, slots.values())) for slots in (self.inputs, self.outputs))
        return f"{self.name}({inputs}) -> ({outputs})"

    def feeds(self, given: Any) -> dict[str, Any]:
        """Check a mapping of input name to value, or the only input's value. Lists and numbers become arrays."""
        if not isinstance(given, Mapping):
            if len(self._required) != 1:
                raise self._refusal("Give a mapping of input name to array.")
            given = {self._required[0]: given}
        feeds = {}
        for name, value in given.items():
            if name not in self.inputs:
                raise self._refusal(f"There is no input {name!r}. {suggest(name, self.inputs)}")
            feeds[name] = self._checked(self.inputs[name], value)
        for name in self._required:
            if name not in feeds:
                raise self._refusal(f"The input {name!r} is missing.")
        return feeds

    def _checked(self, slot: Slot, value: Any) -> Any:
        if slot.dtype is None:
            return value
        if type(value) is not np.ndarray or value.dtype != slot.dtype or slot.kind == "string":
            value = self._converted(slot, slot.dtype, value)
        shape = slot.shape
        if shape is not None and not _fits(value.shape, shape):
            lacks_rows = bool(shape) and _fits((1, *value.shape), shape)
            advice = " Add a first axis of 1." if lacks_rows else ""
            raise self._refusal(f"{slot.name!r} has the shape {_axes(value.shape)}, and needs {_axes(shape)}.{advice}")
        return value

    def _converted(self, slot: Slot, dtype: np.dtype[Any], value: Any) -> Any:
        """An array has a type of its own, which must be the right one. Plain values take the input's, if they fit."""
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._refusal(f"{slot.name!r} is not an array: {error}") from error
        if slot.kind == "string":
            texts = np.asarray(value, object)
            if not all(isinstance(text, str) for text in texts.flat):
                raise self._refusal(f"{slot.name!r} must hold only text.")
            return texts
        if hasattr(value, "dtype"):
            if array.dtype != dtype:
                raise self._refusal(f"{slot.name!r} is {array.dtype}, and needs {dtype}. Convert it with astype.")
            return array
        if array.size and array.dtype.kind not in _CONVERTIBLE.get(dtype.kind, ""):
            raise self._refusal(f"{slot.name!r} needs {dtype} values, which {reprlib.repr(value)} does not hold.")
        try:
            with np.errstate(over="raise"):
                return np.array(array.tolist(), dtype).reshape(array.shape)  # from a list, so that integers never wrap
        except (OverflowError, FloatingPointError) as error:
            raise self._refusal(f"{slot.name!r} holds a number that does not fit in {dtype}.") from error

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{problem}\nThe graph is {self}")


@functools.lru_cache(maxsize=1024)  # it runs for every input of every call
def _fits(shape: tuple[int, ...], wanted: tuple[int | str, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        size == axis or isinstance(axis, str) for size, axis in zip(shape, wanted, strict=True)
    )


def _axes(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _slot(port: Any, has_default: bool) -> Slot:
    optional = port.type.HasField("optional_type")
    held = port.type.optional_type.elem_type if optional else port.type
    tensor = held.tensor_type
    sizes = [
        a.dim_value if a.HasField("dim_value") and a.dim_value >= 0 else a.dim_param or "?" for a in tensor.shape.dim
    ]
    dtype = _dtype(tensor.elem_type) if tensor.elem_type else None
    return Slot(
        port.name, _kind(held), dtype, tuple(sizes) if tensor.HasField("shape") else None, optional or has_default
    )


def _kind(held: Any) -> str:
    if held.HasField("sequence_type"):
        return f"sequence({_kind(held.sequence_type.elem_type)})"
    if held.HasField("map_type"):
        return f"map({_element(held.map_type.key_type)}, {_kind(held.map_type.value_type)})"
    return _element(held.tensor_type.elem_type) if held.tensor_type.elem_type else "any"


def _element(code: int) -> str:
    return str(_dtype(code)).replace("object", "string")


def _dtype(code: int) -> np.dtype[Any]:
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(code)
