import contextlib

import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError
from modelyard.models.architectures.bert import Bert
from modelyard.models.architectures.llama import Llama
from modelyard.registry import MODELS
from tests.encoder_checkpoints import save_bert


def test_a_model_that_cannot_split_refuses_more_than_one_rank(tiny_llama):
    with pytest.raises(ConfigError, match="'world_size' is 2, but Llama runs in one process"):
        build_pipeline(model=tiny_llama, world_size=2)
    with pytest.raises(ConfigError, match="one process"):
        Llama(tiny_llama, world_size=2)
    assert build_pipeline(model=tiny_llama, world_size=1)("Once", max_new_tokens=2)["token_ids"]


def test_no_built_in_model_ignores_world_size():
    accepting = set()
    for group in MODELS.modules.values():
        for name, cls in group.items():
            if cls.__module__.startswith("modelyard."):
                with contextlib.suppress(ConfigError):
                    cls.check_options({"world_size": 2}, "model", "")
                    accepting.add(name)
    assert accepting == {"gpt2-split", "gpt3-split"}


def test_a_model_that_does_not_generate_refuses_a_draft_model(tiny_llama, tmp_path):
    save_bert(tmp_path)
    with pytest.raises(ConfigError, match="no use for 'draft_model'"):
        build_pipeline("feature-extraction", tmp_path, draft_model=str(tiny_llama))
    with pytest.raises(ConfigError, match="no use for 'draft_model'"):
        Bert(tmp_path, draft_model=str(tiny_llama))
