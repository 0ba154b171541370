"""What modelyard's graphs take on disk and in memory."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx

from benchmarks import generators as g
from benchmarks.engines.checkpoints import download
from benchmarks.harness import Bench, log
from benchmarks.races import Arguments
from benchmarks.report import Table, Target

WEIGHTS_FACTOR, OVERHEAD_MEGABYTES = 1.15, 150
_LOOKUP = re.compile("gather|embed|lookup", re.IGNORECASE)  # in the name of an operator


class Footprint(NamedTuple):
    """In megabytes."""

    stored: float
    read_each_step: float
    peak: float
    first_peak: float


def measure(bench: Bench, model: str, work: Arguments) -> dict[str, Footprint]:
    """For each precision, in a fresh process that builds the graph and in one that finds it. Nothing is built yet."""
    footprints, cache = {}, Path(os.environ["MODELYARD_CACHE"])
    for precision, engine in g.OURS.items():
        if bench.selects(engine):
            log(f"building {model} in {precision}")
            before, peaks = set(cache.rglob("*.onnx*")), []
            for _ in range(2):
                with bench.start(engine, model) as worker:
                    peaks.append(worker.call("generate", *work).peak_megabytes)
            files = set(cache.rglob("*.onnx*")) - before
            stored = sum(path.stat().st_size for path in files if path.suffix == ".data")
            unread = sum(looked_up_bytes(path) for path in files if path.suffix == ".onnx")
            footprints[precision] = Footprint(stored / 1e6, (stored - unread) / 1e6, peaks[1], peaks[0])
    return footprints


def looked_up_bytes(path: Path) -> int:
    """Of the tables in a graph's weight file of which a step reads only a row or two."""
    graph = onnx.load(path, load_external_data=False).graph
    read = {name for node in graph.node if not _LOOKUP.search(node.op_type) for name in node.input}
    tables = (tensor for tensor in graph.initializer if tensor.name not in read)
    return sum(int(entry.value) for tensor in tables for entry in tensor.external_data if entry.key == "length")


def largest_tensor(model: str) -> float:
    """In megabytes, as the checkpoint stores it."""
    with (download(model) / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return max(end - start for start, end in (each.get("data_offsets", (0, 0)) for each in header.values())) / 1e6


def table(footprints: Mapping[str, Footprint]) -> Table:
    columns = ("Stored weights", "Read in a step", "Peak, graph cached", "Peak, first build")
    rows = {precision: dict(zip(columns, each, strict=True)) for precision, each in footprints.items()}
    return Table("modelyard's memory with one stream, in MB.", dict.fromkeys(columns, ",.0f"), rows, "Precision")


def targets(footprints: Mapping[str, Footprint], model: str) -> Iterator[Target]:
    for precision, each in footprints.items():
        most, added = WEIGHTS_FACTOR * each.stored + OVERHEAD_MEGABYTES, each.first_peak - each.peak
        yield Target(f"{precision}: peak memory, graph cached", each.peak, "at most", most, "{:,.0f} MB")
        yield Target(f"{precision}: added by a first build", added, "at most", 2 * largest_tensor(model), "{:,.0f} MB")
