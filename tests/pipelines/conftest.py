import json

import pytest

from tests.isolation import restored_registries  # noqa: F401


@pytest.fixture
def model_folder(tmp_path):
    """Makes a folder whose configuration.json has the given keys."""

    def make(**configuration):
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "configuration.json").write_text(json.dumps(configuration))
        return folder

    return make
