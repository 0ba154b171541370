"""Servers in processes of their own, and a client that is light enough to share their cores."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from benchmarks import machine
from benchmarks.harness import ENVIRONMENT, Bench, Engine

HOST = "127.0.0.1"
PATIENCE = 600  # seconds


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    @contextmanager
    def sent(self, path: str, body: Mapping[str, Any] | bytes | None = None) -> Iterator[http.client.HTTPConnection]:
        """A connection with a request on its way. Leaving the block hangs up."""
        with closing(http.client.HTTPConnection(HOST, self.port, PATIENCE)) as connection:
            content = json.dumps(body).encode() if isinstance(body, Mapping) else body
            connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"})
            yield connection

    def ask(self, path: str, body: Mapping[str, Any] | bytes | None = None) -> tuple[int, bytes]:
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def events(self, path: str, body: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Each is read and parsed as it comes, as a real client would."""
        with self.sent(path, {**body, "stream": True}) as connection:
            response = connection.getresponse()
            if response.status != 200:
                sys.exit(f"{path} answered {response.status}: {response.read().decode()}")
            return [json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {")]

    def stalled(self, data: bytes) -> socket.socket:
        """Sends that much, and then nothing. Its buffers are small, so that an unread answer soon blocks the server."""
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        connection.connect((HOST, self.port))
        connection.sendall(data)
        return connection

    def metrics(self) -> Callable[[str], int]:
        """modelyard's, as of now. The function adds up those that match a pattern."""
        text = self.ask("/metrics")[1].decode()
        return lambda pattern: round(sum(map(float, re.findall(rf"^modelyard_{pattern}.* (\S+)$", text, re.MULTILINE))))

    def printed(self) -> str:
        file = self.output.fileno()  # its position is shared with the server, which is still writing
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def megabytes(self) -> float:
        return self._status("VmRSS") * 1024 / 1e6

    def threads(self) -> int:
        return self._status("Threads")

    def _status(self, key: str) -> int:
        return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])


def encoded(path: str, body: Mapping[str, Any] | None = None) -> bytes:
    """A request, for a bare socket."""
    content = b"" if body is None else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


@contextmanager
def started(command: Sequence[object]) -> Iterator[Server]:
    """Run a server on a free loopback port. Both kinds take --host and --port, and have /health."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    environment = {key: value for key, value in (os.environ | ENVIRONMENT).items() if key != "MODELYARD_API_KEY"}
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(arguments, stdout=output, stderr=output, env=environment) as process,
    ):
        try:
            server = Server(port, process, output)
            while not _is_ready(server):
                if process.poll() is not None:
                    sys.exit(f"{command[0]} stopped:\n{server.printed()}")
                time.sleep(0.2)
            yield server
        finally:
            process.kill()


@contextmanager
def modelyard_server(
    bench: Bench, models: Mapping[str, Any], settings: Mapping[str, Any] = {}, **limits: float
) -> Iterator[Server]:
    """`models` has the `model` of each task's config. `settings` are keywords of `build_pipeline`."""
    with tempfile.TemporaryDirectory() as folder:
        configs = [Path(folder, f"{task}.json") for task in models]
        for path, (task, model) in zip(configs, models.items(), strict=True):
            path.write_text(json.dumps({"task": task, "device": "cpu", "model": model}))
        flags = [f"--set={key}={value}" for key, value in {"threads": bench.threads, **settings}.items()]
        flags += [f"--limit={name}={value}" for name, value in limits.items()]
        with started([sys.executable, "-P", "-m", "modelyard", "serve", *configs, *flags]) as server:
            yield server


@contextmanager
def llama_server(bench: Bench, engine: Engine, model: str, *arguments: object) -> Iterator[Server]:
    """llama.cpp's server, from MODELYARD_BENCH_LLAMA_SERVER or the PATH. `engine` writes its model file."""
    program = shutil.which(os.environ.get("MODELYARD_BENCH_LLAMA_SERVER", "llama-server"))
    if program is None:
        sys.exit("Put llama-server on the PATH or in MODELYARD_BENCH_LLAMA_SERVER, or pass --only modelyard")
    with bench.start(engine, model) as converter:
        file = converter.call("convert").value
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    bench.versions["llama-server"] = re.search(r"version: (.+)", version.stdout + version.stderr)[1]
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    unmapped = ["--load-mode", "none"] if "--load-mode" in usage else ["--no-mmap"]  # mapped weights can be evicted
    settings = ["--model", file, *unmapped, "--threads", bench.threads, "--cache-ram", 0, *arguments]
    with started([program, *settings]) as server:
        features = re.search(r"system_info: .*", server.printed())
        if features and machine.has_avx2() and "AVX2 = 1" not in features[0]:
            sys.exit(f"{program} has no AVX2 kernels, which would flatter modelyard. Compile it for this processor")
        yield server


def _is_ready(server: Server) -> bool:
    with suppress(OSError):
        return server.ask("/health")[0] == 200
    return False
