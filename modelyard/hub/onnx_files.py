"""What an ONNX file declares, and where its weights may lie."""

import copy
import functools
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from modelyard.errors import ModelError, os_errors_as
from modelyard.hub.repository import stays_inside

SUFFIX = ".onnx"


class Outline(NamedTuple):
    """An ONNX file, less its nodes and weights."""

    metadata: dict[str, str]
    inputs: list[Any]  # ValueInfoProto
    outputs: list[Any]
    defaults: frozenset[str]  # the inputs for which the file holds a value
    operators: frozenset[tuple[str, str]]  # domain and name
    data_files: tuple[str, ...]  # relative to the file's folder, and never outside it


def is_onnx(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def read_model(path: Path) -> Any:
    """The file as a `ModelProto`. External weights stay where they are."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    with os_errors_as(ModelError, f"Cannot read {path}"), suppress(DecodeError):
        if (model := onnx.load_model(path, format="protobuf", load_external_data=False)).HasField("graph"):
            return model
    raise ModelError(f"{path} is not an ONNX model. It may be cut short, or be a Git LFS pointer: fetch it again.")


def read_outline(path: Path) -> Outline:
    with os_errors_as(ModelError, f"Cannot read {path}"):
        stat = path.stat()
    return _outline(path.absolute(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=8)  # one load asks several times, and each reading parses the whole file
def _outline(path: Path, version: tuple[int, ...]) -> Outline:
    model = read_model(path)
    graph = model.graph
    # Copies, since a part of a message keeps all of it in memory.
    inputs, outputs = ([copy.copy(port) for port in ports] for ports in (graph.input, graph.output))
    stored = {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}
    return Outline(
        {entry.key: entry.value for entry in model.metadata_props},
        inputs,
        outputs,
        frozenset(stored.intersection(port.name for port in inputs)),
        frozenset((node.domain, node.op_type) for node in _parts(model, "NodeProto")),
        data_files(model, path),
    )


def data_files(model: Any, path: Path) -> tuple[str, ...]:
    """The files that hold the external weights of the model at `path`."""
    names = {
        entry.value
        for tensor in _parts(model, "TensorProto")
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for name in names:
        if not isinstance(name, str) or "\0" in name or not stays_inside(name):
            raise ModelError(f"{path} takes weights from {name!r}, outside its folder. Save it with them beside it.")
    return tuple(sorted({posixpath.normpath(name) for name in names}))


def check_data_files(path: Path, names: tuple[str, ...]) -> None:
    """A link may lead only into the graph's folder, or to where the graph's own link leads, as in a hub's cache."""
    homes = path.parent.resolve(), path.resolve().parent
    for data in (path.parent / name for name in names):
        if not os.path.isfile(data):
            raise ModelError(f"{path} keeps weights in {data}, which is missing. Copy that file too.")
        if not any(map(data.resolve().is_relative_to, homes)):
            raise ModelError(f"{path} takes weights from {data}, a link that leads outside its folder. Use a copy.")


def _parts(message: Any, kind: str) -> Iterator[Any]:
    """Every message of that kind, within subgraphs, attributes, functions and sparse tensors too."""
    if message.DESCRIPTOR.name == kind:
        yield message
    if message.DESCRIPTOR.name in ("TensorProto", "ValueInfoProto"):  # listing a tensor's fields copies its bytes
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _parts(part, kind)
