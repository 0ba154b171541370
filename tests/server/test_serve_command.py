"""`modelyard serve`, as a process."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.isolation import run_python
from tests.server.harness import HELLO, PATIENCE, Running, eventually

COMMAND = [sys.executable, "-m", "modelyard", "serve"]
WAITER = """
import time
from pathlib import Path
from modelyard import Pipeline
from modelyard.registry import PIPELINES

@PIPELINES.register_module("wait", module_name="wait")
class Waiter(Pipeline):
    def stream(self, inputs):
        yield "before"
        while not Path("go").exists():
            time.sleep(0.01)
        yield "after"

    def close(self):
        Path("closed").touch()
"""


@contextlib.contextmanager
def started(*arguments, **keywords):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, arguments), "--port=0"], **pipes, **keywords) as process:
        try:
            lines = []
            while not (url := re.search(r"Serving at (http://127\.0\.0\.1:\d+)/v1", "".join(lines))):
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


def test_several_configs_are_served_and_sigterm_finishes_what_is_running(tmp_path, tiny_llama):
    (tmp_path / "waiter.py").write_text(WAITER)
    (tmp_path / "wait.json").write_text(json.dumps({"task": "wait", "imports": ["waiter"]}))
    (tmp_path / "chat.yaml").write_text(f"task: text-generation\nname: chat\nmodel: {tiny_llama}\n")
    with started("chat.yaml", "wait.json", "--limit=new_tokens=3", cwd=tmp_path) as (process, running):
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
