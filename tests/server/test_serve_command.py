"""`modelyard serve`, as a process."""

import contextlib
import json
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.isolation import run_python
from tests.server.harness import HELLO, PATIENCE, Running, eventually, rest

COMMAND = [sys.executable, "-m", "modelyard", "serve"]
WAITER = """
import time
from pathlib import Path
from modelyard import Pipeline
from modelyard.registry import PIPELINES

@PIPELINES.register_module("wait", module_name="wait")
class Waiter(Pipeline):
    confined = False

    def take_model(self):
        while Path("loading").exists():
            time.sleep(0.01)

    def forward(self, inputs):
        return "a" * inputs

    def stream(self, inputs):
        yield "before"
        while not Path("go").exists():
            time.sleep(0.01)
        yield "after"

    def close(self):
        Path("closed").touch()
"""


@pytest.fixture
def waiter(tmp_path, monkeypatch):
    (tmp_path / "waiter.py").write_text(WAITER)
    (tmp_path / "wait.json").write_text(json.dumps({"task": "wait", "imports": ["waiter"]}))
    monkeypatch.chdir(tmp_path)
    return "wait.json"


@contextlib.contextmanager
def started(*arguments, until="Serving at", **keywords):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, arguments), "--port=0"], **pipes, **keywords) as process:
        try:
            lines = []
            while not (url := re.search(rf"{until} (http://127\.0\.0\.1:\d+)/", "".join(lines))):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            yield process, Running(url[1])
        finally:
            process.kill()


def refuses_connections(running):
    try:
        return not running.http.get("/health")
    except httpx.TransportError:
        return True


def test_several_configs_are_served_and_sigterm_finishes_what_is_running(tmp_path, tiny_llama, waiter):
    (tmp_path / "chat.yaml").write_text(f"task: text-generation\nname: chat\nmodel: {tiny_llama}\n")
    with started("chat.yaml", waiter, "--limit=new_tokens=3") as (process, running):
        assert running.openai.chat.completions.create(model="chat", messages=HELLO).usage.completion_tokens == 3
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(running.post, "pipelines/wait", input=1, stream=True)
            try:
                eventually(lambda: running.metric("first_chunk_seconds_count", model="wait"))
                process.send_signal(signal.SIGTERM)
                eventually(lambda: refuses_connections(running))
            finally:
                (tmp_path / "go").touch()
            assert answer.result().text == 'data: "before"\n\ndata: "after"\n\ndata: [DONE]\n\n'
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out, (tmp_path / "closed").exists()) == (0, "", True)
    assert "POST /v1/chat/completions" in err
    assert "Traceback" not in err


def test_it_is_live_while_it_loads_and_logs_json_under_its_name(waiter):
    Path("loading").touch()
    with started(waiter, "--name=mine", "--log-format=json", until="probes at") as (process, running):
        with running.connect("pipelines/mine", {"input": 2}) as early:
            assert [running.http.get(path).status_code for path in ("/live", "/ready")] == [200, 503]
            Path("loading").unlink()
            assert early.recv(12) == b"HTTP/1.1 200"
        assert running.http.get("/ready").is_success
        assert [model.id for model in running.openai.models.list()] == ["mine"]
        process.send_signal(signal.SIGTERM)
        entries = list(map(json.loads, process.communicate(timeout=PATIENCE)[1].splitlines()))
    assert [(each["route"], each["status"]) for each in entries if each.get("model") == "mine"] == [
        ("/v1/pipelines/{name}", 200)
    ]


def test_a_model_that_cannot_load_is_the_last_line_of_the_log(tmp_path):
    arguments = ["absent.yaml", "--port=0", "--log-format=json", "--log-level=error"]
    ended = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, timeout=PATIENCE)
    entry = json.loads(ended.stderr)
    assert (ended.returncode, entry["level"], "absent.yaml" in entry["message"]) == (1, "error", True)


def test_stalled_clients_hold_up_neither_others_nor_the_exit(waiter):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    with started(waiter, "--limit=client_seconds=1", preexec_fn=few_files) as (process, running), ExitStack() as stack:
        stalled = []
        for _ in range(100):
            with contextlib.suppress(ConnectionError):
                stalled.append(stack.enter_context(running.send(b"POST /v1/comp")))
        assert set(map(rest, stalled)) == {b""}
        eventually(lambda: not refuses_connections(running))

        slow = stack.enter_context(running.connect("pipelines/wait", {"input": 100_000_000}))
        slow.recv(1)
        stack.enter_context(running.connect("pipelines/wait", {}, length=100))
        stack.enter_context(running.send(b"POST /v1/comp"))
        process.send_signal(signal.SIGTERM)
        while process.poll() is None and slow.recv(100_000):  # it reads, and would take minutes
            time.sleep(0.1)
        err = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, Path("closed").exists(), "Traceback" in err) == (0, True, False)


@pytest.mark.parametrize(("seconds", "second", "status"), [(1, None, 1), (600, signal.SIGTERM, 143)])
def test_a_hook_that_never_ends_cannot_keep_the_process(waiter, seconds, second, status):
    with started(waiter, f"--limit=client_seconds={seconds}") as (process, running):
        endless = {"input": 1, "stream": True}
        with running.connect("pipelines/wait", endless) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            process.send_signal(signal.SIGTERM)
            if second:
                eventually(lambda: refuses_connections(running))
                process.send_signal(second)
            err = process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, "still at work" in err) == (status, not second)


@pytest.mark.real
def test_the_default_model_answers():
    with started("text-generation") as (_, running):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = running.openai.chat.completions.create(
            model="HuggingFaceTB/SmolLM2-135M-Instruct", messages=question, max_tokens=10, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_mistakes_are_found_before_any_model_is_loaded(monkeypatch, capsys):
    from modelyard.cli import main

    def fails(*arguments):
        monkeypatch.setattr(sys, "argv", ["modelyard", "serve", "absent.yaml", *arguments])
        with pytest.raises(SystemExit, match=r"1|2|ERROR"):
            main()
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in fails(f"--port={taken.getsockname()[1]}")
    monkeypatch.delattr(socket, "create_server")  # whatever happens, nothing listens beyond loopback
    assert "--allow-no-key" in fails("--host=0.0.0.0")
    assert "Did you mean 'queue'" in fails("--limit=queu=1")
    assert "'queue' is '0'" in fails("--limit=queue=0")
    assert "a name of its own" in fails("other.yaml", "--name=a", "--name=a")
    assert "give each a config file" in fails("other.yaml", "--model=a")


def test_a_missing_extra_says_what_to_install():
    code = """
        import sys
        sys.modules["fastapi"] = None
        try:
            import modelyard.server
        except ImportError as error:
            print(error)
    """
    assert 'pip install ".[server]"' in run_python(code)
