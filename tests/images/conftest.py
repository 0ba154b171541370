import functools

import pytest

from tests.images.pictures import save_image_model


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives folders that tests share, and must not change."""
    return functools.cache(lambda kind, head=True: save_image_model(tmp_path_factory.mktemp(kind), kind, head))
