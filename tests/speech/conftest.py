import json
from unittest import mock

import pytest

from modelyard import build_pipeline
from modelyard.generation import Engine
from modelyard.preprocessors.audio.log_mel import LogMel
from tests.single_file import whispers
from tests.speech.scripted import VOCABULARY, Script


@pytest.fixture(scope="module")
def one_torch_thread():
    """On tiny models, further threads only spin."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def full_length(tmp_path_factory):
    """A random checkpoint with Whisper's 30 seconds and 448 positions."""
    with mock.patch.multiple(whispers, SECONDS=30, POSITIONS=448, SIZE=VOCABULARY):
        whispers.save_whisper(folder := tmp_path_factory.mktemp("full-length"))
    settings = {"is_multilingual": True, "max_initial_timestamp_index": None}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with build_pipeline("auto-speech-recognition", folder, device="cpu", threads=1, seed=0) as pipe:
        yield pipe


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def scripted(full_length, script, monkeypatch):
    """The pipeline, with `script` for its model."""
    monkeypatch.setattr(LogMel, "__call__", lambda _, samples: samples)
    monkeypatch.setattr(full_length.model, "hidden_states", lambda samples: samples)
    monkeypatch.setattr(full_length.model, "engine", Engine(script))
    monkeypatch.setattr(full_length.model, "logits_in_parts", script.logits_in_parts)
    return full_length
