"""The oldest libraries that setup.cfg allows do the main jobs, with the results of the ones installed here."""

import json
import os
import shutil
import subprocess
import sys
import venv
from urllib.request import Request, urlopen

import pytest
from packaging.requirements import Requirement

from tests.checkpoints import save_causal
from tests.encoder_checkpoints import save_bert, save_t5
from tests.hub.servers import HuggingFaceHub, ModelScopeHub
from tests.images.pictures import picture, save_image_model
from tests.released.test_stored import assert_holds
from tests.single_file.whispers import save_whisper
from tests.test_extras import ROOT, SETUP

pytestmark = [pytest.mark.large, pytest.mark.timeout(900)]

SHORT = ["-s", "max_new_tokens=6"]
JOBS = {
    "hugging-face": ["text-generation", "Hi", "--chat", "-m", "hf://acme/llama", *SHORT],
    "modelscope": ["text-generation", "Hi", "-m", "modelscope://acme/llama", "-s", "precision=int8", *SHORT],
    "portable": ["text-generation", "Hi", "-m", "llama", "-s", "kernels=portable", "-s", "precision=int4", *SHORT],
    "schema": ["text-generation", "Hi", "-m", "llama", "--schema", "schema.json"],
    "jieba": ["text-generation", "你好世界", "-m", "llama", "-s", "preprocessor=text-gen-jieba-tokenizer", *SHORT],
    "sentencepiece": ["text2text-generation", "Hi", "-m", "t5", *SHORT],
    "yaml": ["embed.yaml", "Hi"],
    "image": ["image-classification", "picture.png", "-m", "vit"],
    "speech": ["auto-speech-recognition", str(ROOT / "examples/speech.flac"), "-m", "whisper", "-s", "seed=0"],
}


def lowest(listed):
    needs = [Requirement(line) for line in listed.strip().splitlines()]
    needs = [need for need in needs if need.marker is None or need.marker.evaluate()]
    bounds = {need.name: [each.version for each in need.specifier if each.operator == ">="] for need in needs}
    return [f"{name}=={version}" for name, [version] in bounds.items()]


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """An interpreter with the lower bounds of the base install and of the server."""
    venv.create(folder := tmp_path_factory.mktemp("oldest"))
    pins = lowest(SETUP["options"]["install_requires"]) + lowest(SETUP["options.extras_require"]["server"])
    python = folder / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", *pins], check=True
    )
    yield python
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_causal(folder / "llama").bfloat16().save_pretrained(folder / "llama")
    save_t5(folder / "t5")
    save_bert(folder / "bert")
    save_whisper(folder / "whisper", ends=True)
    save_image_model(folder / "vit", "vit")
    picture().save(folder / "picture.png")
    (folder / "schema.json").write_text('{"type": "boolean"}')
    (folder / "embed.yaml").write_text("task: sentence-embedding\nmodel: bert\n")
    (folder / "rows.csv").write_text("id,text\n1,Hi\n2,Bye\n")
    return folder


@pytest.fixture(scope="module")
def start(files, tmp_path_factory):
    """Starts the command under an interpreter, with empty caches and the hubs on loopback."""
    with HuggingFaceHub() as huggingface, ModelScopeHub() as modelscope:
        for hub in (huggingface, modelscope):
            hub.publish("acme/llama", {path.name: path.read_bytes() for path in (files / "llama").iterdir()})

        def start(python, *arguments):
            home = tmp_path_factory.mktemp("home")
            environment = os.environ | huggingface.environment(home) | modelscope.environment(home)
            environment |= {"PYTHONPATH": str(ROOT), "MODELYARD_CACHE": str(home / "graphs"), "no_proxy": "127.0.0.1"}
            pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
            command = [python, "-m", "modelyard", *arguments]
            return subprocess.Popen(command, cwd=files, env=environment, encoding="utf-8", **pipes)

        yield start


def printed(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out


@pytest.mark.parametrize("job", JOBS)
def test_a_job_has_the_same_result(job, oldest, start):
    old, new = (json.loads(printed(start(python, "run", *JOBS[job], "--json"))) for python in (oldest, sys.executable))
    assert_holds(old, new)


def test_a_run_over_a_file_and_the_other_commands_work(oldest, start, files):
    printed(start(oldest, "run", "embed.yaml", "-i", "rows.csv", "-o", "out.jsonl"))
    assert ["result" in json.loads(line) for line in (files / "out.jsonl").read_text().splitlines()] == [True, True]
    printed(start(oldest, "export", "embed.yaml", "exported"))
    assert "text_embedding" in printed(start(oldest, "run", "exported", "Hi"))
    assert "text-generation" in printed(start(oldest, "list"))
    assert "--input" in printed(start(oldest, "run", "--help"))


def test_the_server_answers(oldest, start):
    with start(oldest, "serve", "text-generation", "-m", "llama", "--port", "0") as server:
        try:
            said = []
            while (line := server.stderr.readline()) and "Serving at" not in line:
                said.append(line)
            assert line, "".join(said)
            url = line.partition("Serving at ")[2].partition(",")[0]
            model = json.load(urlopen(f"{url}/models"))["data"][0]["id"]
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
            request = Request(
                f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            assert json.load(urlopen(request))["usage"]["completion_tokens"] == 3
        finally:
            server.kill()
