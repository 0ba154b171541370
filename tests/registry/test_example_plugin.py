"""Installs the example package, and reaches it as its users would. Only the processes started here can see it."""

import ast
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import tiny_tokenizer
from tests.encoder_checkpoints import save_bert
from tests.generation.helpers import reference_logits, reference_tokens
from tests.isolation import run_python
from tests.torch_checkpoints import save
from tests.verification.damage import damage

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "modelyard-example"
TUTORIAL = (ROOT / "docs" / "plugin-tutorial.md").read_text(encoding="utf-8")
TEXT = "The quick brown fox, and the lazy dog. 机器学习是人工智能的核心。"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the package."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", folder / "site", source], check=True)
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "site"), str(ROOT)]), "PYTHONUTF8": "1"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_bert(folder := tmp_path_factory.mktemp("bert"), max_position_embeddings=64)
    return folder


def cli(environment, *arguments):
    command = [sys.executable, "-m", "modelyard", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_task_from_python(installed, bert, tmp_path):
    code = """
        import json, pickle, shutil, sys
        from modelyard import ModelyardError, build_pipeline

        source, text = shutil.copytree(sys.argv[1], "source"), sys.argv[2]
        pipe = build_pipeline("keyword-extraction", source, top_n=100, diversity=0)
        result = pipe(text)
        embed = build_pipeline("sentence-embedding", source, normalize_embeddings=True)
        phrases = [each["keyword"] for each in result["keywords"]]
        scores = embed({"source_sentence": text, "sentences_to_compare": phrases})["scores"]

        assert pickle.loads(pickle.dumps(pipe))(text) == result
        assert pipe("of the") == pipe("") == {"keywords": [], "truncated": False}
        assert pipe("fox " * 70)["truncated"]
        assert [type(error).__name__ for error in pipe([3, "a" * 20_001], on_error="return")] == ["InputError"] * 2
        assert pipe(text, top_n=4, diversity=1) != pipe(text, top_n=4)
        pipe.save_pretrained("saved")
        pipe.export("export")
        shutil.rmtree(source)
        assert build_pipeline(model="saved")(text) == result
        assert build_pipeline(model="export")(text) == build_pipeline(model="saved", kernels="portable")(text)
        print(json.dumps([phrases, [each["score"] for each in result["keywords"]], scores]))
    """
    phrases, scores, cosines = json.loads(run_python(code, bert, TEXT, env=installed, cwd=tmp_path))
    english = {"quick", "brown", "fox", "lazy", "dog", "quick brown", "brown fox", "lazy dog"}
    assert sorted(phrases) == sorted({*english, "机器", "学习", "机器学习", "人工智能", "核心"})
    assert scores == sorted(scores, reverse=True) == pytest.approx(cosines, abs=1e-5)


def test_the_task_from_its_config_and_the_command_line(installed, bert):
    result = json.loads(cli(installed, "run", EXAMPLE / "keywords.yaml", TEXT, "--model", bert, "--json"))
    assert len(result["keywords"]) == 3
    listing = cli({**installed, "COLUMNS": "200"}, "list")
    assert all(name in listing for name in ("keyword-extraction", "keyword-candidates", "gpt_bigcode"))


def test_verify_runs_the_tasks_own_check_which_can_fail(installed, bert, tmp_path):
    assert re.search(r"^ok +keyword scores", cli(installed, "verify", "keywords", "--model", bert), re.M)
    cli(installed, "export", "keywords", tmp_path, "--model", bert)
    damage(tmp_path / "encoder.onnx", -1)
    with pytest.raises(AssertionError, match="differs from the reference"):
        cli(installed, "verify", tmp_path, "--reference", bert)


def test_the_server_takes_its_input_as_text(installed, bert):
    code = """
        import sys
        from modelyard import build_pipeline
        from tests.server.harness import serving

        pipe = build_pipeline("keywords", sys.argv[1])
        with serving(pipe) as server:
            for text in (sys.argv[2], "/usr/share/words is a list of words"):
                assert server.post("pipelines/keywords", input=text).json() == pipe(text)
                assert pipe(text)["keywords"]
    """
    run_python(code, bert, TEXT, env=installed)


def test_the_architecture_gives_transformers_tokens_on_a_graph(installed, tmp_path):
    reference = save(model := tmp_path / "model", "gpt_bigcode")
    expected = reference_tokens(reference, tiny_tokenizer()("Once upon")["input_ids"], max_new_tokens=12)
    config = tmp_path / "config.json"
    section = {"source": str(model), "backend": "onnx"}
    config.write_text(json.dumps({"task": "text-generation", "model": section, "pipeline": {"max_new_tokens": 12}}))
    assert json.loads(cli(installed, "run", config, "Once upon", "--json"))["token_ids"] == expected
    code = "import sys, modelyard; print(modelyard.build_pipeline(model=sys.argv[1]).model.logits([5, 6, 7]).tolist())"
    logits = json.loads(run_python(code, model, env=installed))
    np.testing.assert_allclose(logits, reference_logits(reference, [5, 6, 7]), atol=1e-4)


@pytest.mark.real
def test_the_tutorials_example_runs(installed):
    [code] = re.findall(r"^```python\n(from modelyard import build_pipeline\n.*?)^```", TUTORIAL, re.M | re.S)
    assert run_python(code, env=installed).splitlines() == re.findall(r"^# (\[.*)", code, re.M)


def test_the_tutorial_quotes_the_package():
    files = [
        path.read_text(encoding="utf-8") for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".toml", ".yaml")
    ]
    blocks = re.findall(r"^```(?:python|toml|yaml)\n(.*?)^```", TUTORIAL, re.M | re.S)
    quotes = [block for block in blocks if "build_pipeline" not in block]
    assert len(quotes) >= 4
    assert [quote for quote in quotes if not any(quote in text for text in files)] == []


def test_the_tutorial_leaves_out_no_line_of_code():
    sources = [path.read_text(encoding="utf-8") for path in (EXAMPLE / "modelyard_example").glob("*.py")]
    lines = {line for source in sources for line in source.splitlines()[1:]}  # the first is the docstring
    assert lines
    assert lines - set(TUTORIAL.splitlines()) == set()


def test_it_uses_public_names_alone():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (EXAMPLE / "modelyard_example").glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = [
        (node.module, name.name) for node in imports for name in node.names if node.module.split(".")[0] == "modelyard"
    ]
    assert ours
    for module, name in ours:
        assert module == "modelyard.errors" or name in importlib.import_module(module).__all__
