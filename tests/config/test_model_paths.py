import json

import pytest

from modelyard import build_pipeline
from modelyard.config import FolderConfig, read_config
from modelyard.pipelines import saving


def model_section(folder, **section):
    (folder / "config.json").write_text(json.dumps({"model": section}))
    return read_config(folder / "config.json")[0].model


def test_relative_paths_start_at_the_file(tmp_path):
    (tmp_path / "small").mkdir()
    section = model_section(tmp_path, source="net.onnx", tuning_results="a100.json", draft_model="small")
    assert list(section.values()) == [str(tmp_path / name) for name in ("net.onnx", "a100.json", "small")]
    draft = model_section(tmp_path, draft_model={"source": "./gone", "precision": "int4"})["draft_model"]
    assert draft == {"source": str(tmp_path / "gone"), "precision": "int4"}


@pytest.mark.parametrize("name", ["acme/small", "modelscope://acme/small", "hf://acme/small/net.onnx"])
def test_a_hub_id_stays_as_it_is(tmp_path, name):
    assert model_section(tmp_path, source=name, draft_model=name) == {"source": name, "draft_model": name}


def test_a_keywords_path_is_absolute_in_the_pipelines_config(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "none.json").write_text("[]")
    for given in ("none.json", tmp_path / "none.json"):
        config = build_pipeline(model=tiny_llama, tuning_results=given).config
        assert config["model"]["tuning_results"] == str(tmp_path / "none.json")


def test_machine_keys_are_neither_saved_in_a_folder_nor_taken_from_one(tmp_path):
    kept = {"precision": "int8", "backend": "onnx"}
    section = {**kept, "tuning_results": "/a.json", "draft_model": "acme/small", "world_size": 2, "threads": 3}
    saving.save(tmp_path / "saved", {"model": section}, None, None, [])
    assert json.loads((tmp_path / "saved" / "configuration.json").read_text())["model"] == kept
    (tmp_path / "configuration.json").write_text(json.dumps({"model": section}))
    assert FolderConfig.read(tmp_path).model == kept
