from types import SimpleNamespace

import pytest

from modelyard import build_pipeline
from tests.single_file.whispers import save_whisper, session_of


def _exported(folder, **settings):
    reference = save_whisper(source := folder / "source", **settings)
    with build_pipeline("auto-speech-recognition", source, device="cpu") as pipe:
        pipe.export(path := folder / "whisper.onnx", single_file=True)
    return SimpleNamespace(source=source, reference=reference, path=path, session=session_of(path))


@pytest.fixture(scope="session")
def multilingual(tmp_path_factory):
    return _exported(tmp_path_factory.mktemp("multilingual"), bins=128, ends=True)


@pytest.fixture(scope="session")
def english(tmp_path_factory):
    return _exported(tmp_path_factory.mktemp("english"), multilingual=False)
