"""A graph's two files: NAME.onnx, and its weights in NAME.onnx.data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelyard.graphs.graph import Graph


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
    write_graph(graph, folder / graph_name, data_name)
