"""A Ray cluster of two nodes on this machine, each with its own network and its own processes.

One virtual cable joins them, and neither has a route to anywhere else. It needs Linux, util-linux, iproute2 and root.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import psutil

HEAD, OTHER = "192.0.2.1", "192.0.2.2"  # of the range that is reserved for examples
PORT = 6379
ADDRESS = f"{HEAD}:{PORT}"

_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
# Ray's defaults take up to a minute to give up on a silent node.
_QUICK = {"health_check_period_ms": 1000, "health_check_timeout_ms": 2000, "health_check_failure_threshold": 3}


def obstacle() -> str | None:
    """Why the nodes cannot be made here, if they cannot."""
    try:
        subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], check=True, capture_output=True, text=True)
    except OSError as error:
        return f"Network namespaces cannot be made: {error}"
    except subprocess.CalledProcessError as error:
        return f"Network namespaces cannot be made: {error.stderr.strip()}"
    return None


class Node:
    """Namespaces that last until `kill`, or until this process ends."""

    def __init__(self, stack: ExitStack, ip: str, token: str) -> None:
        self.ip = ip
        self._stack = stack
        self._environment = {
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        self._started: list[Popen[str]] = []
        self._keeper = stack.enter_context(
            Popen([*_UNSHARE, "cat"], bufsize=0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        )
        self._keeper.stdin.write(b"\n")
        self._keeper.stdout.readline()
        [self.init] = psutil.Process(self._keeper.pid).children()
        stack.callback(self.kill)

    def start(self, command: Sequence[Any], cwd: Path = Path(), **options: Any) -> Popen[str]:
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--pid", "--mount", f"--wd={cwd.absolute()}"]
        process = Popen([*enter, *map(str, command)], env=os.environ | self._environment, text=True, **options)
        self._started.append(process)
        return process

    def run(self, command: str) -> None:
        if self.start(command.split()).wait():
            raise RuntimeError(f"`{command}` failed on {self.ip}")

    def processes(self) -> list[psutil.Process]:
        running = [psutil.Process(each.pid) for each in self._started if each.poll() is None]
        return [child for parent in running for child in parent.children(recursive=True)]

    def lose(self) -> None:
        """As in a power cut: the other node hears nothing, not even that its connections are closed."""
        self.run("ip link set cable down")
        self.kill()

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.init.send_signal(signal.SIGKILL)  # the kernel then kills every process in its namespace
        for process in self._started:
            process.wait()


@contextmanager
def cluster() -> Iterator[tuple[Node, Node]]:
    """The head and the other node, with a CPU each."""
    with ExitStack() as stack:
        token = os.urandom(16).hex()
        head, other = (Node(stack, ip, token) for ip in (HEAD, OTHER))
        cable = f"ip link add cable netns {head.init.pid} type veth peer name cable netns {other.init.pid}"
        subprocess.run(cable.split(), check=True)
        for node in (head, other):
            for command in (f"address add {node.ip}/30 dev cable", "link set cable up", "link set lo up"):
                node.run(f"ip {command}")
        for node in (head, other):
            with node.start([sys.executable, "-m", __name__, node.ip], stdout=PIPE).stdout as said:
                if not said.readline():
                    raise RuntimeError(f"Ray did not start on {node.ip}")
        yield head, other


def _be_a_node(ip: str) -> None:
    """What `ray start` does, less its questions to public addresses and to clouds' metadata services."""
    from modelyard.integrations.ray.cluster import import_ray, loopback_only

    own = {"gcs_server_port": PORT, "_system_config": _QUICK} if ip == HEAD else {"gcs_address": ADDRESS}
    room = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 * 2**20}
    private = import_ray()._private
    with loopback_only():  # an address that is given outright is still used
        parameters = private.parameter.RayParams(node_ip_address=ip, include_dashboard=False, **own, **room)
        node = private.node.Node(parameters, head=ip == HEAD)
    print(node.node_id, flush=True)
    signal.pause()


if __name__ == "__main__":
    _be_a_node(sys.argv[1])
