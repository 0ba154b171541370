"""A graph's two files: NAME.onnx, and its weights in NAME.onnx.data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelyard.errors import ConfigError
from modelyard.graphs.graph import Graph
from modelyard.graphs.native.fusion import fuse
from modelyard.graphs.native.steps import join_steps

MAX_SINGLE_FILE = 2**31 - 1  # protobuf's limit


def graph_files(name: str) -> tuple[str, str]:
    return f"{name}.onnx", f"{name}.onnx.data"


@contextmanager
def new_graph(folder: Path, name: str) -> Iterator[Graph]:
    """Yield an empty graph, and write it once the block has filled it."""
    from modelyard.graphs.writer import write_graph

    graph_name, data_name = graph_files(name)
    with (folder / data_name).open("wb") as data:
        graph = Graph(data)
        yield graph
        fuse(graph)
        join_steps(graph)
    write_graph(graph, folder / graph_name, data_name)


def join_files(folder: Path, name: str, *, required: bool) -> None:
    """Move a graph's weights into its own file. Where they do not fit, that is an error only if it is `required`."""
    import onnx

    graph, data = (folder / file for file in graph_files(name))
    if graph.stat().st_size + data.stat().st_size <= MAX_SINGLE_FILE:
        graph.write_bytes(onnx.load(graph).SerializeToString())
        data.unlink()
    elif required:
        raise ConfigError("The weights pass the 2 GB that one ONNX file can hold. Export them as external data.")
