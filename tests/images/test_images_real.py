"""Published checkpoints, on the two photographs that come with scikit-learn."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import transformers

import modelyard
from tests.encoder_checkpoints import load
from tests.images.pictures import CLASSIFY, EMBED

pytestmark = pytest.mark.real

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def photos():
    pytest.importorskip("sklearn")
    return [str(files("sklearn.datasets.images") / name) for name in ("china.jpg", "flower.jpg")]


@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", pytest.param("google/vit-base-patch16-224", marks=pytest.mark.large)]
)
def test_labels_and_scores_equal_transformers(photos, name):
    pipe = load(None, name)
    for ours, theirs in zip(pipe(photos), transformers.pipeline(CLASSIFY, name, device="cpu")(photos), strict=True):
        assert ours["labels"] == [each["label"] for each in theirs]
        assert ours["scores"] == pytest.approx([each["score"] for each in theirs], abs=2e-3)
    assert modelyard.verify(pipe).passed


def test_dinov2_equals_transformers(photos, kernels):
    pipe, theirs = (
        load(EMBED, None, kernels=kernels),
        transformers.pipeline(EMBED, "facebook/dinov2-small", device="cpu"),
    )
    for photo in photos:
        for pool in (True, False):
            np.testing.assert_allclose(pipe(photo, pool=pool)["img_embedding"], theirs(photo, pool=pool)[0], atol=2e-3)
    assert modelyard.verify(pipe).passed


def test_dinov2_keeps_its_vectors_in_int8(photos, kernels):
    exact, rounded = (load(EMBED, None, precision=precision, kernels=kernels) for precision in ("fp32", "int8"))
    for photo in photos:
        a, b = exact(photo)["img_embedding"], rounded(photo)["img_embedding"]
        assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.998
    assert modelyard.verify(rounded).passed


@pytest.mark.parametrize(("task", "key", "length"), [(CLASSIFY, "labels", 3), (EMBED, "img_embedding", 384)])
def test_the_ready_configs_run(photos, task, key, length):
    assert len(modelyard.build_pipeline(config=CONFIGS / f"{task}.yaml")(photos[0])[key]) == length
