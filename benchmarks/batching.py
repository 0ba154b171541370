"""Races of the tasks that take one forward pass: in bulk, at the peers' best batch size, and one input at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import Engine, Turn, Worker, log, turns
from benchmarks.races import Race, race
from benchmarks.ratios import Comparison
from benchmarks.report import Table, Target, lead

FP32, INT8 = "modelyard-fp32", "modelyard-int8"
BULK, BATCH, SINGLE = "In bulk", "Best batch size", "One at a time"
LEAST_SHARE = 0.99  # of fp32's labels, in int8
_BATCHES = ", batches of "


def our_engines(adapter: str) -> list[Engine]:
    """fp32, int8 and the control."""
    fp32, int8 = (Engine(f"modelyard-{each}", f"modelyard:{adapter}", {"precision": each}) for each in ("fp32", "int8"))
    return [fp32, int8, fp32.control()]


def in_bulk(
    workers: Mapping[str, Worker], inputs: Sequence[Any], sizes: Sequence[int], rounds: int, method: str = "predict"
) -> Race:
    """Each peer enters once for each batch size, and a size stays while it may be that peer's best."""
    log(BULK)
    entries: dict[str, Turn] = {}
    classes = []
    for name, worker in workers.items():
        if name.startswith("modelyard"):
            worker.turn(method, inputs)
            entries[name] = partial(worker.turn, method, inputs)
        else:
            worker.turn(method, inputs, max(sizes))  # the warm-up that takes the most memory
            classes.append({f"{name}{_BATCHES}{size}": partial(worker.turn, method, inputs, size) for size in sizes})
            entries |= classes[-1]
    return race(entries, None, [()] * rounds, [name for each in classes for name in each], classes)


def one_at_a_time(workers: Mapping[str, Worker], inputs: Sequence[Any], rounds: int) -> Race:
    log(SINGLE)
    return race(turns(workers, "predict_each"), (inputs,), [(inputs,)] * rounds)


def entries_of(result: Race, peer: str) -> list[str]:
    return [name for name in result.replies if name.partition(_BATCHES)[0] == peer]


def over(result: Race, name: str, peer: str) -> Comparison | None:
    """Over the peer at its best batch size."""
    return result.compare(name, entries_of(result, peer))


def put_best_speeds(table: Table, column: str, result: Race, work: int) -> None:
    """A row for each engine, with a peer's best batch size among those that ran every round."""
    for engine in dict.fromkeys(name.partition(_BATCHES)[0] for name in result.replies):
        best = max(filter(result.finished, entries_of(result, engine)), key=lambda name: result.speed(name, work))
        table.put(engine, column, result.speed(best, work))
        if best != engine:
            table.put(engine, BATCH, best.partition(_BATCHES)[2])


def first_answers(result: Race, engine: str) -> Any:
    """None if the engine was left out."""
    return next((result.replies[name][0].value for name in entries_of(result, engine)), None)


def speed_targets(job: str, bulk: Race, single: Race, peer: str) -> list[Target]:
    """Both precisions are held to the same fp32 peer."""
    return [
        Target(f"{job}, fp32, in bulk", over(bulk, FP32, peer), "at least", 2),
        Target(f"{job}, fp32, one at a time", over(single, FP32, peer), "at least", 3),
        Target(f"{job}, int8, in bulk", over(bulk, INT8, peer), "at least", 5),
        Target(f"{job}, int8, one at a time", over(single, INT8, peer), "at least", 5),
    ]


def headline(targets: Sequence[Target]) -> Table:
    """One row of the README for each precision, from `speed_targets`."""
    table = Table("", {"Over": "", BULK: "", SINGLE: ""}, corner="Job")
    for bulk, single in zip(targets[0::2], targets[1::2], strict=True):
        if bulk.value and single.value:
            cells = {"Over": single.value.rival, BULK: lead(bulk.value), SINGLE: lead(single.value)}
            table.rows[bulk.measure.removesuffix(", in bulk")] = cells
    return table
