"""A graph under construction: nodes as plain records, and weights that go to disk as soon as they are made."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from modelyard.errors import ModelError

Array = NDArray[Any]
Shape = Sequence[int | str]

_INLINE_BYTES = 1024
_ALIGNMENT = 4096  # a tensor that starts on a page is mapped, not copied


@dataclass(eq=False)
class Node:
    op: str  # prefixed with its domain and a colon, unless it is standard
    name: str
    inputs: list["Value | None"]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass(eq=False)
class Value:
    """A tensor in a graph. Activations are [tokens, width]: the real tokens of every row, with no padding."""

    graph: "Graph" = field(repr=False)
    name: str
    dtype: np.dtype[Any]
    width: int | None = None
    producer: Node | None = field(default=None, repr=False)

    def __add__(self, other: "Value | float") -> "Value":
        return self._combine("Add", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._combine("Mul", other)

    def cast(self, dtype: DTypeLike) -> "Value":
        if self.dtype == dtype:
            return self
        return self.graph.op("Cast", self, dtype=dtype, width=self.width, to=np.dtype(dtype))

    def _combine(self, op: str, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            other = self.graph.constant(np.array(other, self.dtype))
        if self.width and other.width and self.width != other.width:
            raise ModelError(f"{self.name} ({self.width} features) does not match {other.name} ({other.width}).")
        dtype = np.promote_types(self.dtype, other.dtype)
        return self.graph.op(op, self.cast(dtype), other.cast(dtype), width=self.width)


class Stored(NamedTuple):
    """Where a weight lies in the data file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int
    length: int


class Graph:
    def __init__(self, data: BinaryIO) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[tuple[Value, Shape]] = []
        self.outputs: list[tuple[Value, Shape]] = []
        self.constants: dict[str, Array | Stored] = {}
        self.metadata: dict[str, str] = {}
        self._data = data
        self._names: Counter[str] = Counter()

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        value = Value(self, name, np.dtype(dtype))
        self.inputs.append((value, shape))
        return value

    def output(self, name: str, value: Value, shape: Shape) -> None:
        assert value.producer is not None, "an output is computed by a node"
        slots = value.producer.outputs
        slots[slots.index(value.name)] = value.name = name
        self.outputs.append((value, shape))

    def constant(self, array: Array, name: str = "constant") -> Value:
        if array.nbytes >= _INLINE_BYTES:
            return self.joined([array], name)
        self.constants[name := self.unique(name)] = array
        return Value(self, name, array.dtype, array.shape[-1] if array.ndim else None)

    def joined(self, parts: Iterable[Array], name: str) -> Value:
        """One constant from arrays that follow each other along their first axis. Only one is in memory at a time."""
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        start, rows = self._data.tell(), 0
        for part in parts:
            self._data.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            rows += len(part)
        stored = Stored(part.dtype, (rows, *part.shape[1:]), start, self._data.tell() - start)
        self.constants[name := self.unique(name)] = stored
        return Value(self, name, stored.dtype, stored.shape[-1])

    def ints(self, values: int | Sequence[int]) -> Value:
        return self.constant(np.array(values, np.int64))

    def op(
        self,
        op: str,
        *inputs: Value | None,
        name: str = "",
        dtype: DTypeLike | None = None,
        width: int | None = None,
        **attributes: Any,
    ) -> Value:
        """Add a node. Its result has the first input's type, unless `dtype` says otherwise."""
        name = self.unique(f"{name}/{op.rpartition(':')[2]}".lstrip("/"))
        node = Node(op, name, list(inputs), [name], attributes)
        self.nodes.append(node)
        first = next(value for value in inputs if value is not None)
        return Value(self, name, first.dtype if dtype is None else np.dtype(dtype), width, node)

    def further_output(self, first: Value, width: int | None = None) -> Value:
        """One more result of the node that made `first`."""
        node = first.producer
        assert node is not None
        node.outputs.append(f"{node.name}:{len(node.outputs)}")
        return Value(self, node.outputs[-1], first.dtype, width, node)

    def split(self, x: Value, widths: Sequence[int], name: str) -> list[Value]:
        first = self.op("Split", x, self.ints(widths), name=name, width=widths[0], axis=-1)
        return [first, *(self.further_output(first, width) for width in widths[1:])]

    def drop_unused(self) -> None:
        """Keep only the nodes that some output depends on."""
        wanted = {value.name for value, _ in self.outputs}
        needed = []
        for node in reversed(self.nodes):
            if wanted.intersection(node.outputs):
                if "Skip" in node.op and node.outputs[-1] not in wanted:  # a sum that no residual path reads
                    del node.outputs[1:]
                needed.append(node)
                wanted.update(value.name for value in node.inputs if value)
        self.nodes = needed[::-1]

    def unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"
