import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel

import modelyard
from modelyard.errors import ConfigError, DeviceError, InputError, ModelError, StorageError
from tests.isolation import restored_registries, run_python  # noqa: F401
from tests.onnx_files.graphs import WEIGHTS, rows, write

X = rows(2)
EXPECTED = {"y": X @ WEIGHTS}


@pytest.fixture(autouse=True)
def _registered():
    modelyard.integrations.transformers.register()


def make(folder, graph="net.onnx", **config):
    write(folder / graph, data="weights/w.bin")
    (folder / "config.json").write_text(json.dumps({"model_type": "onnx-base", **config}))
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_auto_classes_open_a_folder(tmp_path):
    write(tmp_path / "other.onnx", "(float[n, 3] x) => (float[n, 3] z) { z = Neg(x) }")
    make(tmp_path, "onnx/net.onnx", model_path="onnx/net.onnx")
    assert AutoConfig.from_pretrained(tmp_path).model_path == "onnx/net.onnx"
    model = AutoModel.from_pretrained(tmp_path, threads=1).eval().to("cpu")
    np.testing.assert_equal([model(X), model({"x": X}), model(x=torch.tensor(X, requires_grad=True))], [EXPECTED] * 3)
    assert (model.device, model.pipe.config["model"]["threads"]) == (torch.device("cpu"), 1)
    assert list(AutoModel.from_pretrained(tmp_path, model_path="other.onnx")(X)) == ["z"]


@pytest.mark.parametrize("device", [None, "cpu", -1, torch.device("cpu")])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_the_pipeline_runs(tmp_path, monkeypatch, device, batch_size):
    pipe = transformers.pipeline("onnx-base", model=make(tmp_path), device=device, batch_size=batch_size)
    runs, session = [], pipe.model.pipe.model.session
    monkeypatch.setattr(session, "run", lambda feeds, run=session.run: runs.append(len(feeds["x"])) or run(feeds))
    np.testing.assert_equal(pipe([X, {"x": X}, torch.tensor(X)]), [EXPECTED] * 3)
    assert runs == ([4, 2] if batch_size else [2, 2, 2])
    np.testing.assert_equal([pipe(X), *pipe(x for x in [X]), pipe.run_single(X, {}, {}, {})], [EXPECTED] * 3)
    assert "OnnxPipeline" in repr(pipe)


@pytest.mark.parametrize("saver", [lambda pipe: pipe, lambda pipe: pipe.model], ids=["pipeline", "model"])
def test_saving_is_a_round_trip(tmp_path, saver):
    source, saved = make(tmp_path / "in", "onnx/net.onnx", id2label={"0": "cat"}), tmp_path / "out"
    saver(transformers.pipeline("onnx-base", model=source)).save_pretrained(saved)
    first = contents(saved)
    assert {name: data for name, data in first.items() if name != "config.json"} == contents(source / "onnx")
    shutil.rmtree(source)
    again = transformers.pipeline("onnx-base", model=saved)
    saver(again).save_pretrained(saved)
    assert contents(saved) == first
    assert again.model.config.id2label == {0: "cat"}
    np.testing.assert_equal([again(X), modelyard.build_pipeline(model=saved)(X)], [EXPECTED] * 2)


def test_a_failed_save_changes_nothing(tmp_path):
    model, target = AutoModel.from_pretrained(make(tmp_path / "in")), tmp_path / "out"
    target.mkdir()
    for name in ("net.onnx", "config.json", "weights"):
        (target / name).write_text("mine")
    before = contents(target)
    with pytest.raises(StorageError, match=r"w\.bin"):
        model.save_pretrained(target)
    assert contents(target) == before


def test_a_repository_downloads_its_graph_and_weights_alone(huggingface, tmp_path):
    files = contents(make(tmp_path / "in", "onnx/net.onnx", model_path="onnx/net.onnx"))
    huggingface.publish("acme/net", files | {"onnx/large.onnx": b"unneeded"})
    pipe = transformers.pipeline("onnx-base", model="acme/net", model_kwargs={"cache_dir": tmp_path / "cache"})
    assert set(huggingface.downloads) == set(files)
    pipe.save_pretrained(tmp_path / "out")
    huggingface.stop()
    offline = AutoModel.from_pretrained("acme/net", cache_dir=tmp_path / "cache", local_files_only=True)
    np.testing.assert_equal([pipe(X), offline(X), AutoModel.from_pretrained(tmp_path / "out")(X)], [EXPECTED] * 3)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"device": 99}, DeviceError, "cuda:99"),
        ({"batch_sise": 2}, ConfigError, "Did you mean 'batch_size'"),
        ({"dtype": "float16"}, ValueError, "types are fixed"),
        ({"model_kwargs": {"model_path": "../net.onnx"}}, ModelError, "no file '../net.onnx' within it"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, keywords, error, message):
    write(tmp_path / "net.onnx")
    with pytest.raises(error, match=message):
        transformers.pipeline("onnx-base", model=make(tmp_path / "in"), **keywords)


def test_a_wrong_input_shows_the_signature(tmp_path):
    with pytest.raises(InputError, match=r"net\.onnx\(x: float32"):
        transformers.pipeline("onnx-base", model=make(tmp_path))({"z": X})


def test_without_the_extra_one_line_says_what_to_install():
    code = """
        import sys, modelyard
        sys.modules["torch"] = None
        try:
            modelyard.integrations.transformers.register()
        except modelyard.ModelyardError as error:
            print(error)
    """
    [line] = run_python(code).splitlines()
    assert 'pip install ".[torch]"' in line


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    program = "".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    assert "assert" in program
    monkeypatch.chdir(tmp_path)
    exec(program, {"__name__": "manual"})
