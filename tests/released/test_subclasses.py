"""Ways in which programs extend the released pipelines."""

import functools

import numpy as np
import pytest

from modelyard import Model, Pipeline, build_pipeline
from modelyard.pipelines.tasks.text_generation import TextGenerationPipeline
from modelyard.registry import MODELS, PIPELINES
from tests.encoder_checkpoints import FEATURES, save_bert
from tests.isolation import restored_registries  # noqa: F401

pytestmark = pytest.mark.usefixtures("restored_registries")


def built(cls, *model, **keywords):
    PIPELINES.register_module("mine", "mine", cls)
    return build_pipeline("mine", *model, **keywords)


def test_a_constructor_may_supply_its_own_model(tiny_llama):
    class Mine(TextGenerationPipeline):
        def __init__(self, model=None, **options):
            super().__init__(Model.from_pretrained(tiny_llama), **options)

    assert built(Mine)("Once", max_new_tokens=3) == build_pipeline(model=tiny_llama)("Once", max_new_tokens=3)


def test_everyday_names_stay_a_subclass_s_own():
    class Mine(Pipeline):
        concurrency, model_class, _origin = 4, dict, "mine"

        def __new__(cls, size=1):
            return super().__new__(cls)

        def __init__(self, size=1):
            super().__init__()

        def set_up(self):
            raise AssertionError

        def forward(self, inputs):
            return [text.upper() for text in inputs]

    assert built(Mine, size=2)(["ab", "cd"], batch_size=2) == ["AB", "CD"]


def test_a_preprocessor_that_a_constructor_drops_still_runs():
    class Mine(Pipeline):
        def __init__(self, preprocessor=None):
            self.preprocessor = None

    assert built(Mine, preprocessor=str.upper)("x") == "X"


def test_a_decorated_forward_gets_the_result(tiny_llama):
    class Mine(TextGenerationPipeline):
        model_task = "text-generation"

        @functools.wraps(TextGenerationPipeline.forward)
        def forward(self, *inputs, **options):
            return {**super().forward(*inputs, **options), "mine": True}

    assert built(Mine, tiny_llama)(["Once"], max_new_tokens=2)[0]["mine"]


def test_a_plain_model_may_be_registered_for_a_built_in_task(tmp_path):
    @MODELS.register_module(FEATURES, module_name="ones")
    class Ones(Model):
        max_input_tokens, vocabulary_size, checkpoint_config = 9, 999, {}

        def forward(self, rows):
            return [np.ones((len(row), 2)) for row in rows]

    save_bert(tmp_path)
    assert build_pipeline(FEATURES, tmp_path, config={"model": {"type": "ones"}})("fox")["text_embedding"].shape == (
        3,
        2,
    )
