import subprocess
import sys
from pathlib import Path

import pytest

from modelyard.errors import ConfigError, HubError
from modelyard.hub import LocalFolder, open_repository
from tests.hub.servers import Hub


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, huggingface: Hub) -> Path:
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "models" / "gpt2"
    for name in ("config.json", "onnx/model.onnx", ".git/HEAD", "data/train/cats/1.jpg"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def test_a_folder_lists_no_hidden_or_deep_trees_and_no_dead_links(folder: Path) -> None:
    (folder / "model.safetensors").symlink_to("gone")
    assert LocalFolder(folder).files == {"config.json", "onnx/model.onnx"}


@pytest.mark.parametrize("source", ["models/gpt2", "./models/gpt2/", "~/models/gpt2", Path("models/gpt2")])
def test_a_folder_has_one_source_however_it_is_written(
    source: str | Path, folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HOME", str(tmp_path))
    repository = open_repository(source)
    assert (repository.source, repository.folder, repository.revision) == (str(folder), folder, None)


def test_a_folder_imports_no_hub_library() -> None:
    program = "import sys, modelyard.hub; modelyard.hub.open_repository('models/gpt2').files; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"huggingface_hub", "modelscope_hub", "urllib.request"} & set(modules)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("./models/gpt", r"no folder .*Did you mean models/gpt2\?"),
        (Path("modles/gpt2"), r"no folder .*Did you mean models\?"),
        ("./models/a/b", r"The nearest folder that exists is .*models\."),
        ("models/gpt2/config.json", "is a file"),
        ("https://hub.invalid/acme/tiny", "not a model id"),
        ("hf://../tiny", "not a model id"),
        ("x" * 5000, "Cannot open"),
        ("", "empty"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_name_that_cannot_be_an_id_asks_no_hub(source: str | Path, message: str, huggingface: Hub) -> None:
    with pytest.raises(HubError, match=message):
        open_repository(source)
    assert not huggingface.requests


def test_a_name_that_could_be_either_gives_both_readings() -> None:
    with pytest.raises(HubError, match=r"Did you mean models/gpt2\?.*Hugging Face has no model models/gpt\."):
        open_repository("models/gpt")


@pytest.mark.parametrize(("source", "revision"), [("models/gpt2", "main"), ("acme/tiny", "../up"), ("acme/tiny", "")])
def test_a_revision_that_cannot_apply_is_refused(source: str, revision: str) -> None:
    with pytest.raises(ConfigError, match="revision"):
        open_repository(source, revision=revision)


def test_the_variable_chooses_the_hub_of_bare_ids(
    huggingface: Hub, modelscope: Hub, monkeypatch: pytest.MonkeyPatch
) -> None:
    huggingface.publish("acme/tiny", {"huggingface": b""})
    modelscope.publish("acme/tiny", {"modelscope": b""})
    assert open_repository("acme/tiny").files == {"huggingface"}

    monkeypatch.setenv("MODELYARD_HUB", "modelscope")
    assert open_repository("acme/tiny").source == "modelscope://acme/tiny"
    assert open_repository(open_repository("hf://acme/tiny").source).files == {"huggingface"}

    monkeypatch.setenv("MODELYARD_HUB", "modelscop")
    with pytest.raises(ConfigError, match="Did you mean 'modelscope'"):
        open_repository("acme/tiny")
