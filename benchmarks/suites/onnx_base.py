"""What a call of the onnx-base pipeline costs beyond a bare `session.run`."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks.harness import Bench, Engine, turns
from benchmarks.races import race
from benchmarks.report import Report, Table, Target, verdicts

ROUNDS = 8
OURS, BARE = Engine("modelyard", "modelyard:Graph"), Engine("onnxruntime", "onnxruntime:Graph")
ENGINES = [OURS, BARE, OURS.control()]

CALLS, WARM_UP_CALLS = 20_000, 1_000
WIDTHS = {"1 input, 1 output": 1, "3 inputs, 3 outputs": 3, "8 inputs, 8 outputs": 8}
SAME = "Same result"


def run(bench: Bench) -> Report:
    table = Table(
        f"Microseconds a call, over {CALLS:,} calls of graphs that do next to nothing: a Relu on each [1, 64] input.",
        {**dict.fromkeys(WIDTHS, ".1f"), SAME: ""},
    )
    for column, width in WIDTHS.items():
        feeds = {f"x{n}": np.random.default_rng(n).standard_normal((1, 64), np.float32) for n in range(width)}
        with tempfile.TemporaryDirectory() as folder, bench.start_all(ENGINES, write_graph(folder, width)) as workers:
            result = race(turns(workers, "repeat"), (feeds, WARM_UP_CALLS), [(feeds, CALLS)] * bench.rounds)
        for name, replies in result.replies.items():
            table.put(name, column, 1e6 / result.speed(name, CALLS))
            right = np.array_equal(replies[0].value, np.maximum(feeds["x0"], 0)) and table.get(name, SAME) != "no"
            table.put(name, SAME, "yes" if right else "no")
    return Report([table, verdicts(target(table, column) for column in WIDTHS)])


def write_graph(folder: str, width: int) -> str:
    inputs, outputs = (", ".join(f"float[batch, 64] {side}{n}" for n in range(width)) for side in "xy")
    nodes = " ".join(f"y{n} = Relu(x{n})" for n in range(width))
    text = f'<ir_version: 10, opset_import: ["": 21]> relu ({inputs}) => ({outputs}) {{ {nodes} }}'
    onnx.save(onnx.parser.parse_model(text), path := Path(folder, "relu.onnx"))
    return str(path)


def target(table: Table, column: str) -> Target:
    ours, bare = table.get(OURS.name, column), table.get(BARE.name, column)
    added = None if ours is None or bare is None else ours - bare
    return Target(f"Added to a call with {column}", added, "below", 50, "{:.1f} µs")
