"""Serve configs from several replicas, on a Ray that keeps to this machine.

python examples/ray_serve.py configs/text-generation.yaml --replicas 2
"""

import argparse
import contextlib
import signal
from pathlib import Path

from ray import serve

from modelyard.integrations.ray import start_local
from modelyard.server.ray_serve import deployment

parser = argparse.ArgumentParser(description="Serve configs from several replicas on a local Ray.")
parser.add_argument("configs", nargs="+", type=lambda name: Path(name).absolute())
parser.add_argument("--replicas", type=int, default=2)
parser.add_argument("--cpus", type=int, default=1, help="for each replica")
parser.add_argument("--port", type=int, default=8000)
arguments = parser.parse_args()

# On a cluster, call ray.init("auto") in its place.
with start_local(num_cpus=arguments.replicas * arguments.cpus), contextlib.suppress(KeyboardInterrupt):
    serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
    serve.run(deployment(*arguments.configs, replicas=arguments.replicas, cpus=arguments.cpus).bind())
    print(f"Serving at http://127.0.0.1:{arguments.port}/v1", flush=True)
    signal.pause()
