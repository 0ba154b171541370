from pathlib import Path

import pytest

import modelyard
from modelyard.errors import ConfigError, InputError
from modelyard.verification import VerificationError
from tests.encoder_checkpoints import load
from tests.verification.damage import damage

pytestmark = pytest.mark.real

SPEECH = "auto-speech-recognition"
CLIP = Path(__file__).parents[2] / "examples" / "speech.flac"
SHORT = {"audio": [CLIP], "texts": ["Please send me the report."]}


@pytest.fixture(scope="module")
def whisper():
    with load(SPEECH, "openai/whisper-tiny") as pipe:
        yield pipe


def failures(pipe):
    with pytest.raises(VerificationError) as raised:
        modelyard.verify(pipe, **SHORT)
    return [check.name for check in raised.value.report.checks if not check.passed]


def test_every_stage_is_compared(whisper):
    names = [check.name for check in modelyard.verify(whisper).checks]
    assert names == [
        "token ids",
        "log-mel features",
        "encoder states",
        "random padded batch",
        "real text",
        "transcript",
    ]


def test_a_damaged_export_fails_from_the_stage_at_fault(whisper, tmp_path):
    whisper.export(tmp_path)
    damage(tmp_path / "decoder.onnx", 1.01)
    assert failures(load(SPEECH, tmp_path)) == ["random padded batch", "real text"]
    damage(tmp_path / "encoder.onnx", 1.01)
    assert failures(load(SPEECH, tmp_path))[0] == "encoder states"


def test_a_quantised_model_passes_unless_its_encoder_is_wrong(monkeypatch):
    pipe = load(SPEECH, "openai/whisper-tiny", precision="int8")
    assert all(check.passed for check in modelyard.verify(pipe, **SHORT).checks)
    encode = pipe.model.hidden_states
    monkeypatch.setattr(pipe.model, "hidden_states", lambda features: -encode(features))
    assert "real text" in failures(pipe)


def test_wrong_features_fail(whisper, monkeypatch):
    monkeypatch.setattr("modelyard.preprocessors.audio.log_mel.RANGE", 7)
    assert failures(whisper)[0] == "log-mel features"


def test_wrong_audio_is_refused(whisper, tiny_llama):
    for pipe, audio in [(whisper, str(CLIP)), (whisper, []), (load("text-generation", tiny_llama), [CLIP])]:
        with pytest.raises(ConfigError, match="audio is a list"):
            modelyard.verify(pipe, audio=audio)
    with pytest.raises(InputError):
        modelyard.verify(whisper, audio=[b"not audio"])


def test_whisper_refuses_the_torch_backend():
    with pytest.raises(ConfigError, match="cannot run on backend='torch'"):
        load(SPEECH, "openai/whisper-tiny", backend="torch")
