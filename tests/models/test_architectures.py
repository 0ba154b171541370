"""The docs' table of architectures is current, and its checkpoints agree with transformers."""

import pytest

from modelyard import build_pipeline
from modelyard.verification import verify
from tests.real_checkpoints import PAGE, REAL, architectures, current_page


def test_the_table_is_current():
    assert REAL.keys() <= architectures().keys()
    assert PAGE.read_text("utf-8") == current_page(), "run: python -m tests.real_checkpoints"


@pytest.mark.real
@pytest.mark.large
@pytest.mark.parametrize(("model_type", "name"), REAL.items())
def test_a_real_checkpoint_agrees_with_transformers(model_type, name):
    with build_pipeline(model=name, device="cpu") as pipe:
        assert (pipe.model.checkpoint_config["model_type"], pipe.model.backend_kind) == (model_type, "graphs")
        assert verify(pipe).passed
