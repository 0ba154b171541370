"""Starts a Ray that keeps to this machine, or joins a cluster, and finds how many actors it has room for."""

import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from unittest.mock import patch
from urllib.parse import urlsplit

from pydantic import Field

from modelyard.config import Record
from modelyard.errors import ConfigError, require
from modelyard.runtime.devices import CPU, parse_device

OBJECT_STORE_BYTES = 512 * 2**20  # Ray would take 30% of the machine's memory; what does not fit goes to disk
CONNECT_SECONDS = 10
_MANY_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

Nodes = Sequence[Mapping[str, float]]  # the resources of each


def import_ray(module: str = "ray") -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    return require(module, extra="ray", purpose="Running on Ray")


def start_local(*, object_store_memory: int = OBJECT_STORE_BYTES, **options: Any) -> Any:
    """Start Ray on this machine, on loopback alone, with no usage statistics and no dashboard.

    `options` go to `ray.init`, as `num_cpus` does. Ray stops with the process, at `ray.shutdown()`, or at the end of
    a `with` block around the result.
    """
    ray = import_ray()
    if ray.is_initialized():
        raise ConfigError("This process is connected to Ray already. Use that Ray, or call ray.shutdown() first.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # it outlasts the start, since Ray Data reads it for every job
    resources = {"TPU": 0, **options.pop("resources", {})}  # Ray asks a cloud's metadata service about any TPU
    with loopback_only():
        return ray.init(
            "local", include_dashboard=False, object_store_memory=object_store_memory, resources=resources, **options
        )


def connect(address: str, **options: Any) -> Any:
    """`address` is "local" for a new Ray, "auto" for the one that this machine is a node of, or a head's HOST:PORT."""
    if address == "local":
        return start_local(**options)
    ray = import_ray()
    try:
        if address != "auto":
            socket.create_connection(_host_and_port(address), CONNECT_SECONDS).close()  # Ray would retry for minutes
        with loopback_only():  # or a loopback address is replaced by one that the cluster may not listen on
            return ray.init(address, **options)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. "
            "Run this on one of its nodes, or give no address to start a Ray here."
        ) from error


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    raise ConfigError(f"A Ray address is the head node's HOST:PORT, or auto; {address!r} is neither.")


@contextmanager
def loopback_only() -> Iterator[None]:
    """Nodes that start inside this block take a loopback address. Ray has no public option for either change."""
    import_ray()
    # Ray swaps 127.0.0.1 for the address that routes to a public DNS server, and then listens on every interface,
    # unless it is in the one-machine mode that it has for macOS and Windows. Its other processes read the variable.
    earlier, os.environ[_MANY_MACHINES] = os.environ.get(_MANY_MACHINES), "0"
    try:
        # With the dashboard and statistics off, the API server would still start, and query clouds' metadata services.
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.node.Node.start_api_server"),
        ):
            yield
    finally:
        del os.environ[_MANY_MACHINES]
        if earlier is not None:
            os.environ[_MANY_MACHINES] = earlier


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
    """Ray would wait for ever for what the cluster does not have.

    With `spare`, the default number of actors leaves a CPU for Ray's tasks that read and write.
    """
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
