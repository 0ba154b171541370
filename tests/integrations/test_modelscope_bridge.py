"""The real modelscope package, on local folders."""

import json
import shutil
import socket
from collections.abc import Generator

import numpy as np
import pytest

from modelyard import Pipeline, build_pipeline
from modelyard.errors import ConfigError, DeviceError, InputError
from modelyard.integrations import modelscope as bridge
from modelyard.registry import PIPELINES
from tests.encoder_checkpoints import FEATURES, SENTENCES, TEXT2TEXT, load, save_bert, save_t5
from tests.generation.helpers import EOS, dictate
from tests.isolation import restored_registries  # noqa: F401

GENERATION = "text-generation"
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """ModelScope swallows the errors of some requests, so attempts are also counted."""
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("These tests have no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert attempts == []


@pytest.fixture
def modelscope(no_network, monkeypatch, tmp_path):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    bridge.register()
    import modelscope

    return modelscope


@pytest.fixture
def pipeline(modelscope):
    return lambda task, folder, **more: modelscope.pipeline(task, str(folder), pipeline_name="modelyard", **more)


def test_text_generation_includes_the_prompt(modelscope, pipeline, tiny_llama):
    from modelscope.outputs import OutputKeys

    pipe, ours = pipeline(modelscope.Tasks.text_generation, tiny_llama, max_new_tokens=6), load(GENERATION, tiny_llama)
    assert isinstance(pipe, modelscope.Pipeline)
    expected = [ours(text, max_new_tokens=6, return_full_text=True)["text"].strip() for text in ("Once", "the fox")]
    assert pipe("Once")[OutputKeys.TEXT] == expected[0]
    assert [result["text"] for result in pipe(["Once", "the fox"], batch_size=2)] == expected
    lazy = pipe(iter(["Once", "the fox"]))
    assert isinstance(lazy, Generator)
    assert [result["text"] for result in lazy] == expected

    answer = ours(CHAT, max_new_tokens=6)["text"].strip()
    assert pipe(CHAT)["text"] == pipe([CHAT])[0]["text"] == answer
    assert not pipe("Once", return_full_text=False)["text"].startswith("Once")
    assert not pipeline(GENERATION, tiny_llama, return_full_text=False)("Once", max_length=9)["text"].startswith("Once")


def test_streams_are_cumulative_and_end_in_the_result(pipeline, tiny_llama):
    pipe = pipeline(GENERATION, tiny_llama)
    dictate(pipe.pipeline, [*pipe.pipeline.tokenizer.encode(" 你 好 fox")[1:], EOS])
    chunks = list(pipe.stream_generate("Say"))
    assert (chunks[-1], chunks[-1]["text"]) == (pipe("Say"), "Say 你好 fox")
    assert len(chunks) > 2
    assert all("Say 你好 fox".startswith(chunk["text"]) for chunk in chunks)

    prompts, options = ["A", "the quick brown fox"], {"max_length": 12}
    whole = pipe(prompts, **options)
    assert [list(stream)[-1] for stream in pipe.stream_generate(prompts, **options)] == whole
    assert list(pipe.stream_generate(prompts, batch_size=2, **options))[-1] == whole
    dropped = pipe.stream_generate(prompts, batch_size=2)
    next(dropped)
    dropped.close()
    assert pipe.model.engine.active == 0


def test_text2text_generation(pipeline, tmp_path):
    save_t5(tmp_path, task_specific_params={"translation": {"prefix": "Hello: ", "max_length": 6}})
    result = pipeline(TEXT2TEXT, tmp_path, sub_task="translation")("fox")
    assert result["token_ids"] == load(TEXT2TEXT, tmp_path)("Hello: fox", max_length=6)["token_ids"]


def test_embeddings_have_modelscopes_shapes(pipeline, tmp_path):
    save_bert(tmp_path)
    features = pipeline(FEATURES, tmp_path)("the fox")["text_embedding"]
    assert isinstance(features, list)
    np.testing.assert_allclose(features, load(FEATURES, tmp_path)("the fox")["text_embedding"][None], atol=1e-5)

    embed = pipeline(SENTENCES, tmp_path)
    result = embed(input={"source_sentence": ["the fox"], "sentences_to_compare": ["a dog", "the sea"]})
    vectors = result["text_embedding"]
    assert (vectors.shape, result["scores"]) == ((3, 32), pytest.approx(list(vectors[1:] @ vectors[0]), rel=1e-5))
    for alone in (embed("the fox"), embed({"source_sentence": ["the fox"]})):
        assert (alone["text_embedding"].shape, alone["scores"]) == ((1, 32), [])
    assert isinstance(embed(["the fox", 3], on_error="return")[1], InputError)


def test_a_folder_can_name_the_bridge(modelscope, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "configuration.json").write_text(json.dumps({"task": GENERATION, "pipeline": {"type": "modelyard"}}))
    assert modelscope.pipeline(GENERATION, model=str(folder))("Once", max_new_tokens=2)["text"].startswith("Once")


def test_keywords_reach_modelyard_and_wrong_ones_are_refused(pipeline, tiny_llama):
    pipe = pipeline(GENERATION, tiny_llama, device="cpu", precision="int8", config={"pipeline": {"max_length": 9}})
    assert (pipe.model.precision, pipe.device_name) == ("int8", "cpu")
    assert build_pipeline(config=pipe.pipeline.config)("A")["usage"]["total_tokens"] == 9
    with pytest.raises(ConfigError, match="Did you mean 'max_new_tokens'"):
        pipeline(GENERATION, tiny_llama, max_new_token=3)
    with pytest.raises(DeviceError):
        pipeline(GENERATION, tiny_llama, device="gpu:99")


def test_a_plugins_task_joins_at_the_next_register(modelscope):
    PIPELINES.register_module("echo", "echo", Pipeline)
    bridge.register()
    assert modelscope.pipeline("echo", pipeline_name="modelyard")([{"a": 1}, [2]]) == [{"a": 1}, [2]]


def test_a_bare_id_means_modelscopes_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models" / "mine").mkdir(parents=True)
    assert bridge._source("owner/name") == "modelscope://owner/name"
    kept = ["models/mine", "hf://owner/name", "./absent", "/absent", "~/absent", None]
    assert list(map(bridge._source, kept)) == kept
