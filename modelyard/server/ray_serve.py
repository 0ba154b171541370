"""The same app as a Ray Serve deployment. It needs the `ray` extra too."""

from typing import Any

from fastapi import FastAPI

from modelyard.integrations.ray.cluster import import_ray
from modelyard.pipelines.builder import Config, build_pipeline
from modelyard.runtime.resources import keep_to_share
from modelyard.server.app import create_app
from modelyard.server.bounds import Limits


def deployment(
    *configs: Config, replicas: int = 2, cpus: int = 1, limits: Limits | None = None, allow_no_key: bool = False
) -> Any:
    """A deployment whose replicas each build these pipelines, and run them on `cpus` threads."""
    serve = import_ray("ray.serve")
    queue = (limits or Limits()).queue

    def build() -> FastAPI:
        _listen_as_the_node_does()
        keep_to_share(cpus)
        pipes = [build_pipeline(config=config) for config in configs]
        return create_app(pipes, limits=limits, allow_no_key=allow_no_key)

    return serve.deployment(
        serve.ingress(build)(),
        name="modelyard",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus},
        # Ray's default of five would cap the engine's batch. Past the queue, it is the app that answers 429.
        max_ongoing_requests=2 * queue,
    )


def _listen_as_the_node_does() -> None:
    """A replica opens a gRPC port on every interface, even on a Ray that keeps to loopback. There is no option."""
    from ray.serve._private import replica

    host, add_port = import_ray().util.get_node_ip_address(), replica.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)
