"""The Ray Serve example, run as it is written."""

import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelyard.integrations.ray.cluster import import_ray
from tests.server.harness import HELLO, PATIENCE, Running, eventually, refusal

ROOT = Path(__file__).parents[2]
WITNESS = """
import os
from modelyard import Pipeline
from modelyard.registry import PIPELINES

@PIPELINES.register_module("pid", module_name="pid")
class Witness(Pipeline):
    def forward(self, inputs):
        return os.getpid()
"""


@pytest.fixture
def example(tmp_path, writer):
    import_ray()
    import psutil  # it comes with Ray

    (tmp_path / "witness.py").write_text(WITNESS)
    (tmp_path / "pid.json").write_text(json.dumps({"task": "pid", "imports": ["witness"]}))
    (tmp_path / "chat.json").write_text(json.dumps(writer.config))
    kept = socket.socket()  # bound and not listening, so that no other process is given the port meanwhile
    kept.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    kept.bind(("127.0.0.1", 0))
    port = kept.getsockname()[1]
    command = [sys.executable, ROOT / "examples" / "ray_serve.py", "chat.json", "pid.json", f"--port={port}"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MODELYARD_API_KEY": "sesame"}
    with kept, subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Serving at") for line in process.stdout)
            yield Running(f"http://127.0.0.1:{port}", "sesame"), psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=PATIENCE)


def test_two_replicas_serve_the_same_app_on_loopback_alone(example, writer):
    running, processes = example
    refusal(running.post("pipelines/pid", input=0), 401)
    running.http.headers["Authorization"] = "Bearer sesame"
    assert refusal(running.post("completions", model="tiny/writer", prompt="a", best_of=2))["param"] == "best_of"

    chunks = running.openai.chat.completions.create(model="tiny/writer", messages=HELLO, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == writer(HELLO)["text"]

    replicas = set()

    def both_answered():
        replicas.update(pool.map(lambda n: running.post("pipelines/pid", input=n).json(), range(8)))
        return len(replicas) == 2

    with ThreadPoolExecutor(8) as pool:
        eventually(both_answered)

    ports = [(each.pid, port) for each in processes if each.is_running() for port in each.net_connections()]
    listening = {(pid, ipaddress.ip_address(port.laddr.ip)) for pid, port in ports if port.status == "LISTEN"}
    assert replicas <= {pid for pid, _ in listening}
    assert [host for _, host in listening if not (getattr(host, "ipv4_mapped", None) or host).is_loopback] == []
