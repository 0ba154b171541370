"""How many actors there are, and what each is given. Ray would wait for ever for what the cluster does not have."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import Field

from modelyard.config import Record
from modelyard.errors import ConfigError
from modelyard.runtime.devices import CPU, parse_device

Nodes = Sequence[Mapping[str, float]]  # the resources of each


class Request(Record):
    """None leaves the choice to modelyard."""

    actors: int | None = Field(None, ge=1)
    num_cpus: int | None = Field(None, ge=1)
    num_gpus: float | None = Field(None, ge=0, allow_inf_nan=False)


class Placement(NamedTuple):
    actors: int
    num_cpus: int
    num_gpus: float
    leaves_a_cpu: bool


def place(request: Request, nodes: Nodes, *, device: Any = None, threads: Any = None, spare: bool = False) -> Placement:
    """With `spare`, the default number of actors leaves a CPU for Ray's tasks that read and write."""
    cpus = request.num_cpus or (threads if isinstance(threads, int) and threads > 0 else 1)
    gpus = _gpus(request.num_gpus, device, nodes)
    room = sum(_room(node, cpus, gpus) for node in nodes)
    if room < (request.actors or 1):
        each = f"{cpus} CPU(s) and {gpus:g} GPU(s)" if gpus else f"{cpus} CPU(s)"
        raise ConfigError(
            f"The cluster has room for {room} actor(s) with {each} each, and the job needs {request.actors or 1}. "
            "Ask for less, or add nodes."
        )
    left_over = any(node.get("CPU", 0) - _room(node, cpus, gpus) * cpus >= 1 for node in nodes)
    actors = request.actors or (max(1, room - 1) if spare and not left_over else room)
    return Placement(actors, cpus, gpus, left_over or actors < room)


def _gpus(asked: float | None, name: Any, nodes: Nodes) -> float:
    device = parse_device(name)
    if device and device.number:
        raise ConfigError(f"Ray chooses each actor's GPU, so the device cannot be {name!r}. Make it 'cuda'.")
    if asked is None:
        return float(device != CPU if device else any(node.get("GPU") for node in nodes))
    if device and bool(asked) == (device == CPU):
        raise ConfigError(f"The device is {name!r}, but each actor is to have {asked:g} GPU(s). Change one of them.")
    if asked > 1 and not asked.is_integer():
        raise ConfigError(f"An actor has whole GPUs or a share of one, so it cannot have {asked:g}.")
    return asked


def _room(node: Mapping[str, float], cpus: int, gpus: float) -> int:
    by_cpus = int(node.get("CPU", 0) // cpus)
    if not gpus:
        return by_cpus
    present = int(node.get("GPU", 0))
    return min(by_cpus, present * math.floor(1 / gpus) if gpus < 1 else present // int(gpus))
