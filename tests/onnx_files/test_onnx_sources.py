import json
import shutil
import sys

import onnx
import pytest

from modelyard import Model, Pipeline, build_pipeline
from modelyard.errors import HubError, MissingExtraError, ModelError
from modelyard.models.onnx_file import OnnxModel
from modelyard.registry import MODELS, PIPELINES
from tests.isolation import restored_registries  # noqa: F401
from tests.onnx_files.graphs import WEIGHTS, as_hub_snapshot, externalise, rows, write

OTHER = "(float[n, 3] x) => (float[n, 3] other) { other = Neg(x) }"


def is_linear(pipe):
    return pipe(rows(2))["y"].tolist() == (rows(2) @ WEIGHTS).tolist()


@pytest.mark.parametrize(
    ("linear", "others", "config"),
    [
        ("net.onnx", [], None),
        ("model.onnx", ["model_fp16.onnx"], {"model_type": "resnet"}),
        ("onnx/model.onnx", ["onnx/model_q4.onnx"], {"model_type": "gpt2"}),
        ("a/b/c/net.onnx", ["model.onnx"], {"model_type": "onnx-base", "model_path": "./a/b/c/net.onnx"}),
    ],
)
def test_a_folder_runs_and_saves_its_graph(tmp_path, linear, others, config):
    write(tmp_path / "in" / linear, data="deep/er/still/w.bin")
    for other in others:
        write(tmp_path / "in" / other, OTHER)
    if config:
        (tmp_path / "in" / "config.json").write_text(json.dumps(config))
    pipe = build_pipeline(model=tmp_path / "in")
    assert is_linear(pipe)
    pipe.save_pretrained(tmp_path / "out")
    shutil.rmtree(tmp_path / "in")
    assert is_linear(build_pipeline(model=tmp_path / "out"))
    assert len(list((tmp_path / "out").rglob("*.onnx"))) == 1


def test_a_file_takes_nothing_from_its_folder(tmp_path, monkeypatch):
    write(tmp_path / "in" / "net.onnx", data="w.bin")
    write(tmp_path / "in" / "model.onnx", OTHER)
    for name in ("config.json", "configuration.json"):
        (tmp_path / "in" / name).write_text("someone else's")
    monkeypatch.chdir(tmp_path / "in")
    pipe = build_pipeline(model="net.onnx")
    monkeypatch.chdir(tmp_path)
    pipe.save_pretrained("out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"net.onnx", "w.bin", "configuration.json"}
    again = [{"config": pipe.config}, {"model": "out"}, {"model": Model.from_pretrained("in/net.onnx")}]
    assert all(is_linear(build_pipeline(**arguments)) for arguments in again)


@pytest.mark.parametrize(
    ("graphs", "config", "message"),
    [
        ([], {}, "holds no .onnx file"),
        (["a.onnx", "b.onnx"], {}, "2 ONNX files: a.onnx, b.onnx. Name one"),
        (["net.onnx"], {"model_path": "nett.onnx"}, "Did you mean 'net.onnx'"),
        (["../net.onnx"], {"model_path": "../net.onnx"}, "no file '../net.onnx' within it"),
    ],
)
def test_a_folder_must_say_which_graph(tmp_path, graphs, config, message):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))
    for name in graphs:
        write(tmp_path / "in" / name)
    with pytest.raises(ModelError, match=message):
        build_pipeline("onnx-base", tmp_path / "in")


def test_a_mistyped_file_is_not_sought_on_a_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "net.onnx").parent)
    with pytest.raises(HubError, match=r"no file .*nett.onnx. Did you mean 'net.onnx'"):
        build_pipeline(model="nett.onnx")


@pytest.mark.parametrize("damage", [lambda _: b"", lambda _: b"version https://git-lfs", lambda whole: whole[:40]])
def test_a_damaged_file_is_named(tmp_path, damage):
    path = write(tmp_path / "net.onnx")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=r"net\.onnx is not an ONNX model"):
        build_pipeline(model=path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder", "subgraph", "missing"])
def test_weights_never_come_from_outside_the_folder(tmp_path, way):
    outside, path = tmp_path / "w.bin", tmp_path / "in" / "net.onnx"
    outside.write_bytes(WEIGHTS.tobytes())
    write(path, data={"parent": "../w.bin", "absolute": str(outside)}.get(way, "sub/w.bin"))
    if way == "subgraph":
        model, value = onnx.load(path, load_external_data=False), onnx.numpy_helper.from_array(WEIGHTS)
        externalise(value, "../w.bin")
        branch = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["c"], value=value)], "b", [], [])
        model.graph.node.append(onnx.helper.make_node("If", ["x"], ["z"], then_branch=branch))
        path.write_bytes(model.SerializeToString())
    elif way in ("link", "missing"):
        (path.parent / "sub/w.bin").unlink()
        (path.parent / "sub/w.bin").symlink_to(outside if way == "link" else "gone")
    elif way == "linked folder":
        shutil.rmtree(path.parent / "sub")
        (path.parent / "sub").symlink_to(tmp_path)
    with pytest.raises(ModelError, match="is missing" if way == "missing" else "outside its folder"):
        build_pipeline(model=path)


def test_the_links_of_a_hub_cache_are_followed(tmp_path):
    snapshot = as_hub_snapshot(tmp_path)
    assert is_linear(build_pipeline(model=snapshot))
    assert is_linear(build_pipeline(model=snapshot / "model.onnx"))


def test_a_file_names_its_task_and_gets_that_tasks_classes(tmp_path):
    path = write(tmp_path / "net.onnx", metadata={"modelyard.task": "totals"})
    with pytest.raises(ModelError, match="names its task as 'totals'"):
        build_pipeline(model=path)

    @MODELS.register_module("totals", "onnx")
    class Totals(OnnxModel):
        pass

    @PIPELINES.register_module("totals", "onnx")
    class TotalsFromOnnx(Pipeline):
        def postprocess(self, outputs):
            return float(outputs["y"].sum())

    PIPELINES.register_module("totals", "totals", type("Usual", (Pipeline,), {}))
    pipe = build_pipeline(model=path)
    pipe.save_pretrained(tmp_path / "saved")
    for again in (path, tmp_path / "saved", pipe.model):
        made = build_pipeline(model=again)
        assert (type(made.model), made(rows(1))) == (Totals, (rows(1) @ WEIGHTS).sum())
    assert is_linear(build_pipeline("onnx-base", path))


def test_a_task_that_runs_no_onnx_file_says_which_do(tmp_path):
    with pytest.raises(ModelError, match=r"text-generation cannot run the ONNX file .*onnx-base"):
        build_pipeline("text-generation", write(tmp_path / "net.onnx"))


def test_the_operators_of_onnxruntime_extensions_are_found(tmp_path, monkeypatch):
    path = write(tmp_path / "m.onnx", "(string[n] x) => (string[n] y) { y = ai.onnx.contrib.StringUpper(x) }")
    assert build_pipeline(model=path)({"x": ["up"]})["y"].tolist() == ["UP"]
    monkeypatch.setitem(sys.modules, "onnxruntime_extensions", None)
    with pytest.raises(MissingExtraError, match=r"m\.onnx needs the single-file extra"):
        build_pipeline(model=path)
