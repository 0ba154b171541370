import os
import shutil
import signal

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, MachineError, ModelError, PipelineError
from modelyard.models.backends.ranks.worker import pack
from tests.checkpoints import CORPUS, save_causal
from tests.generation.helpers import (
    GPT2,
    edit_json,
    load,
    random_tokens,
    reference_logits,
    reference_model,
    reference_tokens,
    streamed,
)
from tests.gpt3_checkpoints import CHINESE, chinese_tokenizer, save_gpt3
from tests.ranks.toy_pipelines import assert_gone, tensor_bytes

TOKENS = random_tokens(150)
PROMPTS = ["Hi", "The quick brown fox jumps over the", "你好 😸", "One, two, three. One, two, three. One,"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Nothing divides evenly but the heads, and every setting differs from GPT-2's."""
    folder = tmp_path_factory.mktemp("gpt2")
    settings = {"n_inner": 77, "activation_function": "relu", "scale_attn_by_inverse_layer_idx": True}
    return folder, save_causal(folder, "gpt2", vocab_size=385, n_positions=1024, tie_word_embeddings=False, **settings)


@pytest.fixture(scope="module")
def split(tiny):
    with load(tiny[0], world_size=2) as pipe:
        yield pipe


def test_logits_equal_transformers(tiny, split):
    assert (split.model.world_size, split.model.precision, split.config["model"]["world_size"]) == (2, "fp32", 2)
    np.testing.assert_allclose(split.model.logits(TOKENS), reference_logits(tiny[1], TOKENS), atol=2e-5)


@pytest.mark.parametrize(
    "options",
    [{"max_new_tokens": 140}, {"num_beams": 3}, {"temperature": 0.9, "seed": 1, "num_return_sequences": 2}],
    ids=str,
)
def test_the_engine_gives_what_it_gives_on_one_graph(tiny, split, options):
    prompts = [*CORPUS, "Hi", " ".join(CORPUS * 5)]  # the last is fed in chunks
    options = {"max_new_tokens": 12, "batch_size": 4, **options}
    found, expected = (
        [[each["token_ids"] for each in result.get("sequences", [result])] for result in pipe(prompts, **options)]
        for pipe in (split, load(tiny[0]))
    )
    assert found == expected


def test_a_dropped_stream_frees_its_slot_and_a_dead_rank_fails_only_the_requests_under_way(split):
    expected = split("Hi", max_new_tokens=8)
    dropped, broken = (split.stream_generate("Hi", min_new_tokens=200) for _ in range(2))
    next(dropped), next(broken)
    del dropped
    assert split.model.engine.active == 1
    pids = split.model.ranks.pids
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(MachineError, match="Rank 1 was killed"):
        list(broken)
    assert_gone(pids)
    assert split("Hi", max_new_tokens=8) == expected


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"world_size": 3}, "does not divide the model's 4 heads. Choose from: 1, 2, 4"),
        ({"world_size": -1}, "'world_size' is -1"),
        ({"precision": "int8"}, "'precision' is 'int8'.*world_size=1"),
        ({"backend": "onnx"}, "'backend'"),
        ({"providers": ["CPUExecutionProvider"]}, "'providers'"),
        ({"draft_model": "other"}, "'draft_model'"),
    ],
)
def test_what_ranks_cannot_honour_is_refused(tiny, keywords, message):
    with pytest.raises(ConfigError, match=message):
        load(tiny[0], **{"world_size": 2, **keywords})


def test_an_export_is_not_split(tiny, tmp_path):
    load(tiny[0]).export(tmp_path)
    with pytest.raises(ConfigError, match="Split the source model"):
        load(tmp_path, world_size=2)


def test_weights_that_do_not_match_the_config_are_refused(tiny, tmp_path):
    edit_json(shutil.copytree(tiny[0], tmp_path / "model") / "config.json", n_layer=1)
    with pytest.raises(ModelError, match="no place for"):
        load(tmp_path / "model", world_size=2)


def test_modelscope_s_gpt3_config_builds_unchanged(test_data, tmp_path):
    gpt2, folder = save_causal(tmp_path / "gpt2", "gpt2"), tmp_path / "gpt3"
    save_gpt3(folder, gpt2, shards=1)
    chinese_tokenizer().save(str(folder / "tokenizer.json"))
    shutil.copy(test_data / "configs/gpt3-from-docs.configuration.json", folder / "configuration.json")
    with build_pipeline(model=folder, device="cpu") as pipe:
        pids = pipe.model.ranks.pids
        assert len(pids) == 2
        expected = reference_tokens(gpt2, pipe.tokenizer.tokenize(CHINESE[0]), max_new_tokens=16, eos_token_id=[0, 2])
        assert pipe(CHINESE[0], max_new_tokens=16)["token_ids"] == expected != []
        pipe.save_pretrained(tmp_path / "saved")
        with pytest.raises(ModelError, match="world_size=1"):
            pipe.export(tmp_path / "exported")
    assert_gone(pids)
    with pytest.raises(PipelineError, match="closed"):
        pipe("Hi")
    for alone in (load(folder, world_size=1), load(tmp_path / "saved")):
        assert alone.model.sessions
        assert alone(CHINESE[0], max_new_tokens=16)["token_ids"] == expected


def test_modelscope_s_gpt3_config_serves_as_a_user_s_config(test_data, tmp_path):
    config, folder = test_data / "configs/gpt3-from-docs.configuration.json", tmp_path / "gpt3"
    save_gpt3(folder, save_causal(tmp_path / "gpt2", "gpt2"), shards=1)
    chinese_tokenizer().save(str(folder / "tokenizer.json"))
    alone = build_pipeline(model=folder, config=config, device="cpu", world_size=1, max_new_tokens=8)
    assert alone.model.sessions
    with build_pipeline(model=folder, config=config, device="cpu", max_new_tokens=8) as pipe:
        assert len(pipe.model.ranks.pids) == pipe.config["model"]["world_size"] == 2
        assert pipe(CHINESE[0]) == alone(CHINESE[0])


def test_two_shards_run_on_four_ranks_in_fp16(tmp_path):
    gpt2 = save_causal(tmp_path / "gpt2", "gpt2")
    save_gpt3(tmp_path, gpt2, shards=2)
    chinese_tokenizer().save(str(tmp_path / "tokenizer.json"))
    with load(tmp_path, world_size=4, precision="fp16") as pipe:
        error = np.abs(pipe.model.logits(TOKENS) - reference_logits(gpt2, TOKENS)).max()
    assert 1e-4 < error < 0.05


@pytest.fixture(scope="module")
def real():
    """gpt2 in transformers, and its continuations."""
    from transformers import AutoTokenizer

    model, tokenizer = reference_model(GPT2), AutoTokenizer.from_pretrained(GPT2)
    return model, tokenizer, [reference_tokens(model, tokenizer(text).input_ids, max_new_tokens=12) for text in PROMPTS]


@pytest.mark.real
@pytest.mark.parametrize(
    "layout",
    ["gpt2", *(pytest.param(f"gpt3 in {files}", marks=pytest.mark.large) for files in ("one file", "three shards"))],
)
def test_gpt2_s_weights_give_transformers_tokens_on_one_rank_and_on_two(real, tmp_path, monkeypatch, layout):
    model, tokenizer, expected = real
    source = GPT2
    if layout != "gpt2":
        monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "cache"))
        save_gpt3(source := tmp_path / "gpt3", model, shards=3 if "shards" in layout else None)
        tokenizer.save_pretrained(source)
    for world_size in (1, 2):
        with load(source, world_size=world_size) as pipe:
            if world_size == 2:
                whole = sum(parameter.nbytes for parameter in model.parameters())
                shares = pipe.model.ranks._exchange(pack((tensor_bytes,)), 120)
                assert whole <= sum(shares)
                assert max(shares) <= 0.6 * whole
            assert [result["token_ids"] for result in pipe(PROMPTS, max_new_tokens=12)] == expected
            assert "".join(streamed(pipe, PROMPTS[1], max_new_tokens=12)) == tokenizer.decode(expected[1])
    shutil.rmtree(tmp_path)  # a gigabyte


@pytest.mark.gpu
def test_two_gpus_agree_with_transformers(tiny):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with load(tiny[0], world_size=2, device="cuda", precision="fp32") as pipe:
        np.testing.assert_allclose(pipe.model.logits(TOKENS), reference_logits(tiny[1], TOKENS), atol=1e-3)
