from pathlib import Path

import pytest

from modelyard import build_pipeline
from modelyard.hub import open_repository
from modelyard.pipelines.survey import survey
from modelyard.runtime import graph_cache
from modelyard.verification import verify
from tests.adapters import save_adapter
from tests.hub.servers import Hub

UNNEEDED = ("pytorch_model.bin", "tf_model.h5", "model.onnx", "onnx/model.onnx", "original/model.safetensors", "run.py")


def test_a_pipeline_downloads_only_what_it_needs_and_then_loads_offline(hub: Hub, tiny_llama: Path) -> None:
    checkpoint = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
    source = hub.publish("acme/tiny", checkpoint | dict.fromkeys(UNNEEDED, b"unneeded"))
    with build_pipeline("text-generation", tiny_llama, max_new_tokens=4) as pipe:
        expected = pipe("hello")

    with build_pipeline("text-generation", source, max_new_tokens=4) as pipe:
        assert pipe("hello") == expected
        config = pipe.config
    assert config["model"]["source"] in {entry.source for entry in graph_cache.entries()}
    assert "model.safetensors" in hub.downloads
    assert set(hub.downloads) <= set(checkpoint)

    hub.stop()
    with build_pipeline(config=config) as pinned, build_pipeline("text-generation", source, max_new_tokens=4) as named:
        assert pinned("hello") == named("hello") == expected


def files_of(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_adapter_finds_its_base_on_the_same_hub_and_both_are_pinned(
    hub: Hub, tiny_llama: Path, tmp_path: Path
) -> None:
    save_adapter(tmp_path / "lora", tiny_llama, target_modules="all-linear")
    with build_pipeline(model=tmp_path / "lora", max_new_tokens=8) as pipe:
        expected = pipe("hello")
    files = {name: data.replace(bytes(tiny_llama), b"acme/tiny") for name, data in files_of(tmp_path / "lora").items()}
    hub.publish("acme/tiny", files_of(tiny_llama))

    with build_pipeline(model=hub.publish("acme/lora", files), max_new_tokens=8) as pipe:
        assert pipe("hello") == expected
        config = pipe.config
        pipe.export(tmp_path / "exported")
    assert config["model"]["source"].endswith("acme/tiny")
    assert config["model"]["adapter"]["source"].endswith("acme/lora")
    assert config["model"]["adapter"]["revision"]
    assert verify(build_pipeline(model=tmp_path / "exported")).passed
    hub.stop()
    assert build_pipeline(config=config, local_files_only=True)("hello") == expected


def test_a_survey_downloads_no_weights(hub: Hub, tiny_llama: Path) -> None:
    files = files_of(tiny_llama)
    found = survey(hub.publish("acme/tiny", files | dict.fromkeys(UNNEEDED, b"unneeded")))
    assert found.size == sum(map(len, files.values()))
    assert found.to_download == len(files["model.safetensors"]) + len(files["generation_config.json"])
    assert found.parameters == pytest.approx(survey(str(tiny_llama)).parameters, rel=0.01)
    assert not open_repository(found.source).has_fetched("model.safetensors")
