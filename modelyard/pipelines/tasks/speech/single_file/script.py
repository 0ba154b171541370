"""Writes an ONNX graph that has loops and branches, and takes finished graphs in as parts of it."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

_END = np.iinfo(np.int64).max


def _binary(op: str) -> Callable[["Term", Any], "Term"]:
    return lambda self, other: self.script.op(op, self, other)


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor, with NumPy's operators. Types are never promoted: an `int` is int64, and a `float` is float32."""

    script: "Script"
    name: str

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __and__, __or__, __mod__, __pow__, equals = map(_binary, ("And", "Or", "Mod", "Pow", "Equal"))

    def __invert__(self) -> "Term":
        return self.script.op("Not", self)

    def within(self, least: Any, most: Any) -> "Term":
        return self.script.op("And", self >= least, self <= most)

    def cast(self, dtype: DTypeLike) -> "Term":
        return self.script.op("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> "Term":
        return self.script.op("Reshape", self, np.array(shape, np.int64))

    def size(self, axis: int = 0) -> "Term":
        """The length of an axis, with the shape [1]."""
        return self.script.op("Shape", self, start=axis, end=axis + 1)

    def take(self, indices: Any, axis: int = 0) -> "Term":
        return self.script.op("Gather", self, indices, axis=axis)

    def cut(self, start: "Term | int" = 0, stop: "Term | int" = _END, axis: int = 0) -> "Term":
        bounds = [[bound] if isinstance(bound, int) else bound for bound in (start, stop)]
        return self.script.op("Slice", self, *bounds, [axis])

    def keep(self, wanted: "Term", axis: int | None = 0) -> "Term":
        return self.script.op("Compress", self, wanted, axis=axis)

    def pad(self, before: "Term | int", after: "Term | int", value: Any = None, axis: int = 0) -> "Term":
        widths = [[width] if isinstance(width, int) else width for width in (before, after)]
        return self.script.op("Pad", self, self.script.op("Concat", *widths, axis=0), value, [axis])

    def any(self) -> "Term":
        return self.script.op("ReduceSum", self.cast(np.int64), keepdims=0) > 0

    def all(self) -> "Term":
        return ~(~self).any()

    def checked(self, holds: "Term", problem: str) -> "Term":
        """The same tensor, unless the run ends here. ONNX has no assertion, but a node that fails is named."""
        stacked = self.script.op("Unsqueeze", self, [0])
        return self.script.op("Gather", stacked, (~holds).any().cast(np.int64), name=f"Refused: {problem}")


class Script:
    def __init__(self, name: str) -> None:
        self.model = onnx.ModelProto(graph=onnx.GraphProto(name=name), producer_name="modelyard")
        self._scopes = [self.model.graph]  # the last one is being written
        self._constants: dict[tuple[Any, ...], str] = {}
        self._numbers = itertools.count()

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str], default: Any = None) -> Term:
        self.model.graph.input.append(_port(name, dtype, shape))
        if default is not None:
            self.model.graph.initializer.append(numpy_helper.from_array(np.array(default, dtype), name))
        return Term(self, name)

    def output(self, name: str, value: Term, dtype: DTypeLike, shape: Sequence[int | str]) -> None:
        self.model.graph.node.append(helper.make_node("Identity", [value.name], [name]))
        self.model.graph.output.append(_port(name, dtype, shape))

    def constant(self, value: Any) -> Term:
        array = np.asarray(value)
        return self._stored(numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array))

    def op(self, op: str, *inputs: Any, **attributes: Any) -> Term:
        """Add a node, such as `Tanh` or `ai.onnx.contrib:BpeDecoder`. An input that is no `Term` becomes a constant."""
        return self.ops(op, 1, *inputs, **attributes)[0]

    def ops(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[Term]:
        """Add a node that has `count` results."""
        domain, _, kind = op.rpartition(":")
        results = [self._fresh(kind) for _ in range(count)]
        names = ["" if each is None else self._term(each).name for each in inputs]
        node = helper.make_node(kind, names, [each.name for each in results], domain=domain, **attributes)
        self._scopes[-1].node.append(node)
        return results

    def where(self, condition: Term, then: Any, otherwise: Any) -> Term:
        return self.op("Where", condition, then, otherwise)

    def join(self, *parts: Any, axis: int = 0) -> Term:
        return self.op("Concat", *parts, axis=axis)

    def range(self, stop: Term) -> Term:
        return self.op("Range", 0, stop.reshape(), 1)

    def branch(self, condition: Term, then: Callable[[], Term], otherwise: Term) -> Term:
        """As `where`, for a value that is computed only if it is needed."""
        first, second = self._subgraph([], lambda: [then()]), self._subgraph([], lambda: [otherwise])
        return self.op("If", condition, then_branch=first, else_branch=second)

    def loop(self, most: Term, body: Callable[..., Sequence[Any]], *state: Any) -> list[Term]:
        """`body` takes the turn's number and the state. It returns whether to go on, and the next state."""
        turn, going, *held = (self._fresh("state") for _ in range(len(state) + 2))
        ports = [_port(turn.name, np.int64, []), _port(going.name, bool, [])]
        ports += [onnx.ValueInfoProto(name=each.name) for each in held]
        graph = self._subgraph(ports, lambda: body(turn, *held))
        return self.ops("Loop", len(state), most.reshape(), True, *state, body=graph)

    def include(self, part: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Term]:
        """Run another graph here, which has no subgraphs, and give its outputs."""
        self.model.ir_version = max(self.model.ir_version, part.ir_version)
        for opset in part.opset_import:
            self.use(opset.domain, opset.version)
        known = {port.name: self._term(feeds[port.name]) for port in part.graph.input}
        known |= {tensor.name: self._stored(tensor) for tensor in part.graph.initializer}
        for node in part.graph.node:
            known |= {name: self._fresh(name) for name in node.output if name}
            inputs, outputs = ([name and known[name].name for name in names] for names in (node.input, node.output))
            self._scopes[-1].node.add(
                op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=node.attribute
            )
        return {port.name: known[port.name] for port in part.graph.output}

    def use(self, domain: str, version: int) -> None:
        imports = self.model.opset_import
        opset = next((each for each in imports if each.domain == domain), None) or imports.add(domain=domain)
        opset.version = max(opset.version, version)

    def _subgraph(self, inputs: list[onnx.ValueInfoProto], write: Callable[[], Sequence[Any]]) -> onnx.GraphProto:
        self._scopes.append(graph := onnx.GraphProto(name=self._fresh("graph").name, input=inputs))
        for result in write():
            graph.output.add(name=self.op("Identity", result).name)  # a result may not come straight from outside
        return self._scopes.pop()

    def _stored(self, tensor: onnx.TensorProto) -> Term:
        """Equal constants are stored once, as an embedding and the head that is tied to it."""
        key = tensor.data_type, *tensor.dims, hashlib.sha256(tensor.raw_data or b"\n".join(tensor.string_data)).digest()
        if key not in self._constants:
            stored = self.model.graph.initializer.add()
            stored.CopyFrom(tensor)
            stored.name = self._constants[key] = self._fresh(tensor.name or "constant").name
        return Term(self, self._constants[key])

    def _term(self, value: Any) -> Term:
        return value if isinstance(value, Term) else self.constant(value)

    def _fresh(self, name: str) -> Term:
        return Term(self, f"{name}@{next(self._numbers)}")


def _port(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
