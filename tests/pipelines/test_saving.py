import json
import shutil

import numpy as np
import pytest

from modelyard import Pipeline, build_pipeline
from modelyard.errors import ConfigError, ModelError, StorageError
from modelyard.registry import PIPELINES
from modelyard.runtime.library import onnxruntime
from tests.encoder_checkpoints import save_t5

TASK = "text-generation"
CHAT = [{"role": "user", "content": "Hello"}]
both = pytest.mark.parametrize("method", ["save_pretrained", "export"])


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def pipe(tiny_llama):
    return build_pipeline(TASK, tiny_llama, device="cpu", max_new_tokens=4)


@both
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_folder_stands_alone(tiny_llama, tmp_path, monkeypatch, method, precision):
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    kernels = "portable" if (method, precision) == ("export", "int8") else "auto"  # the two kinds round differently
    pipe = build_pipeline(TASK, source, device="cpu", precision=precision, kernels=kernels, threads=1, max_new_tokens=5)
    expected = pipe(["fox", CHAT])
    getattr(pipe, method)(tmp_path / "new/out")
    shutil.rmtree(source)
    moved = (tmp_path / "new/out").rename(tmp_path / "moved")
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "cache"))

    again = build_pipeline(model=moved, device="cpu")
    assert (again(["fox", CHAT]), again.model.precision) == (expected, precision)
    assert (moved / "model.safetensors").exists() == (tmp_path / "cache").exists() == (method == "save_pretrained")
    stored = json.loads((moved / "configuration.json").read_text())
    assert (stored["modelyard"]["format_version"], stored["model"]) == (1, {"precision": precision})


def test_bare_onnx_runtime_runs_an_export(pipe, tmp_path):
    pipe.export(tmp_path)
    session = onnxruntime().InferenceSession(tmp_path / "decoder.onnx", providers=["CPUExecutionProvider"])
    tokens = [1, 40, 41, 42]
    feeds = {"input_ids": np.array([tokens])}
    feeds |= {
        name: np.array([n], np.int32) for name, n in [("past_lengths", 0), ("input_lengths", 4), ("logit_counts", 4)]
    }
    for port in session.get_inputs():
        if port.name not in feeds:
            feeds[port.name] = np.zeros((1, port.shape[1], 16, port.shape[3]), np.float32)
    np.testing.assert_allclose(session.run(["logits"], feeds)[0], pipe.model.logits(tokens), atol=1e-4)


def test_an_export_runs_only_as_it_was_made(pipe, tmp_path):
    pipe.export(tmp_path / "out")
    with pytest.raises(ConfigError, match="exported for fp32 on cpu"):
        build_pipeline(model=tmp_path / "out", precision="int8")
    with pytest.raises(ModelError, match="no source weights"):
        build_pipeline(model=tmp_path / "out").save_pretrained(tmp_path / "saved")


@both
def test_a_newer_format_is_neither_opened_nor_replaced(pipe, tmp_path, method):
    getattr(pipe, method)(tmp_path)
    path = tmp_path / "configuration.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2, "novelty": 1'))
    with pytest.raises(ModelError, match=r"format version 2.*Upgrade"):
        build_pipeline(model=tmp_path)
    with pytest.raises(StorageError):
        getattr(pipe, method)(tmp_path)


@both
def test_a_folder_may_be_written_over_by_the_pipeline_that_it_opened(pipe, tmp_path, method):
    getattr(pipe, method)(tmp_path / "out")
    getattr(build_pipeline(model=tmp_path / "out", device="cpu", max_new_tokens=2), method)(tmp_path / "out")
    assert build_pipeline(model=tmp_path / "out", device="cpu")("fox") == pipe("fox", max_new_tokens=2)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


USERS_FILES = {
    "a note": lambda out: (out / "notes.txt").write_text("mine"),
    "a hidden folder": lambda out: ((out / ".git").mkdir(), (out / ".git/HEAD").write_text("mine")),
    "a link to a folder": lambda out: (out / "data").symlink_to(out.parent, target_is_directory=True),
    "another configuration": lambda out: (out / "configuration.json").write_text('{"modelyard": "yes"}'),
    "a broken configuration": lambda out: (out / "configuration.json").write_text("{"),
}


@both
@pytest.mark.parametrize("addition", USERS_FILES)
def test_a_users_files_are_never_destroyed(pipe, tmp_path, method, addition):
    getattr(pipe, method)(tmp_path / "out")
    USERS_FILES[addition](tmp_path / "out")
    before = snapshot(tmp_path)
    with pytest.raises(StorageError, match="did not write"):
        getattr(pipe, method)(tmp_path / "out")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("exported", "asked"),
    [
        ("text2text-generation", "feature-extraction"),
        ("text2text-generation", "sentence-embedding"),
        ("feature-extraction", "text2text-generation"),
    ],
)
def test_an_export_is_refused_for_a_task_with_other_graphs(tmp_path, exported, asked):
    save_t5(tmp_path / "t5")
    build_pipeline(exported, tmp_path / "t5").export(tmp_path / "out")
    with pytest.raises(ModelError, match=f"was exported for {exported}, and its graphs do not serve this task"):
        build_pipeline(asked, tmp_path / "out")


def test_an_export_never_replaces_saved_weights(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    with pytest.raises(StorageError, match="saved weights"):
        build_pipeline(model=tmp_path).export(tmp_path)


@pytest.mark.parametrize("target", [".", "file", "file/below", "x" * 300], ids=["cwd", "file", "below", "long"])
def test_a_target_that_cannot_be_a_new_folder(pipe, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StorageError, match="Cannot write"):
        pipe.save_pretrained(target)
    assert snapshot(tmp_path) == {tmp_path / "file": b"mine"}


@both
def test_a_failure_leaves_the_earlier_save(tiny_llama, tmp_path, method):
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    pipe = build_pipeline(TASK, source)
    getattr(pipe, method)(tmp_path / "out")
    shutil.rmtree(source)
    before = snapshot(tmp_path)
    with pytest.raises(ModelError, match="is gone"):
        getattr(pipe, method)(tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_a_pipeline_without_a_model_is_saved_but_not_exported(tmp_path):
    PIPELINES.register_module("echo", "echo", Pipeline)
    build_pipeline("echo", batch_size=3).save_pretrained(tmp_path)
    assert build_pipeline(model=tmp_path).config["pipeline"] == {"type": "echo", "batch_size": 3}
    with pytest.raises(ModelError, match="no model"):
        build_pipeline("echo").export(tmp_path)


def test_a_part_that_has_no_name_cannot_be_saved(tiny_llama, tmp_path):
    with pytest.raises(ConfigError, match="Register its parts"):
        build_pipeline(TASK, tiny_llama, preprocessor=str.strip).save_pretrained(tmp_path / "out")
    assert snapshot(tmp_path) == {}
