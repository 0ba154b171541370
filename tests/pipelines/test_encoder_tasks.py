"""What text2text-generation, feature-extraction and sentence-embedding have in common."""

import itertools
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, InputError
from tests.encoder_checkpoints import (
    FEATURES,
    SENTENCES,
    TEXT2TEXT,
    TEXTS,
    assert_close,
    dense,
    load,
    save_sentence_files,
    save_t5,
    write_json,
)

TASKS = {FEATURES: {}, SENTENCES: {}, TEXT2TEXT: {"max_new_tokens": 4, "num_return_sequences": 1}}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    save_t5(folder := tmp_path_factory.mktemp("t5"))
    return folder


@pytest.fixture
def own_t5(t5, tmp_path):
    return shutil.copytree(t5, tmp_path / "own")


@pytest.fixture(scope="module", params=TASKS)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def pipe(task, t5):
    return load(task, t5, **TASKS[task])


def words(count):
    """Each is one token."""
    return " ".join(["the"] * count)


def numbers(result):
    if "text_embedding" in result:
        return result["text_embedding"]
    return np.array([*result["token_ids"], result["sequences"][0]["score"]])


def assert_same(found, expected):
    assert_close(numbers(found), numbers(expected), 1e-5)


def test_a_text_gives_the_same_alone_and_beside_a_long_one(pipe):
    texts = [*TEXTS, words(500), ""]
    for text, result in zip(texts, pipe(texts), strict=True):
        assert_same(result, pipe(text))


def test_threads_share_a_pipeline(pipe):
    with ThreadPoolExecutor(8) as threads:
        for found, expected in zip(threads.map(pipe, TEXTS * 4), pipe(TEXTS * 4), strict=True):
            assert_same(found, expected)


def test_a_lazy_iterable_is_read_a_bounded_way_ahead(pipe):
    counter = itertools.count()
    results = pipe((TEXTS[number % 4] for number in counter), batch_size=2)
    assert next(counter) == 0
    assert len(list(itertools.islice(results, 40))) == 40
    assert next(counter) < 200
    results.close()


def test_a_bad_item_is_named_and_spares_the_others(pipe):
    with pytest.raises(InputError, match="Input 1: Expected text"):
        pipe(["fox", 7])
    good, *bad = pipe(["fox", None, words(600), {"body": "fox"}], on_error="return")
    assert_same(good, pipe("fox"))
    assert [(type(error), error.index) for error in bad] == [(InputError, 1), (InputError, 2), (InputError, 3)]


@pytest.mark.parametrize("truncation", [None, False])
def test_a_long_input_is_refused_with_both_numbers(pipe, truncation):
    assert pipe(words(511), truncation=truncation)["truncated"] is False
    with pytest.raises(InputError, match=r"513 tokens, and the limit is 512\. Pass truncation=True"):
        pipe(words(512), truncation=truncation)


def test_truncation_keeps_the_start_and_the_end_token(pipe):
    cut, whole = pipe([f"{words(511)} fox", words(511)], truncation=True)
    assert (cut["truncated"], whole["truncated"]) == (True, False)
    assert_same(cut, whole)


def test_the_limit_can_be_moved_within_what_the_graph_takes(pipe):
    assert pipe(words(520), max_input_tokens=600)["truncated"] is False
    assert_same(pipe(words(9), max_input_tokens=4, truncation=True), pipe(words(3)))
    for limit in (1, 4097):
        with pytest.raises(ConfigError, match="takes 2 to 4,096"):
            pipe("fox", max_input_tokens=limit)


def test_the_tokenizer_sets_the_limit_and_the_side(task, own_t5):
    write_json(own_t5 / "tokenizer_config.json", {"model_max_length": 4, "truncation_side": "left"})
    pipe = load(task, own_t5, **TASKS[task])
    with pytest.raises(InputError, match="the limit is 4"):
        pipe(words(4))
    assert_same(pipe(f"fox {words(3)}", truncation=True), pipe(words(3)))


def test_a_sentence_transformers_folder_cuts_unless_told_not_to(own_t5):
    save_sentence_files(own_t5, max_seq_length=8)
    pipe = load(SENTENCES, own_t5)
    assert [result["truncated"] for result in pipe([words(7), words(8)])] == [False, True]
    assert pipe({"source_sentence": ["fox"], "sentences_to_compare": [words(8)]})["truncated"]
    with pytest.raises(InputError, match="the limit is 8"):
        pipe(words(8), truncation=False)
    assert load(FEATURES, own_t5)(words(8))["text_embedding"].shape == (9, 32)


def test_a_tokenizer_that_is_too_large_for_the_model_is_named(task, own_t5):
    write_json(own_t5 / "tokenizer_config.json", {"extra_ids": 300})
    with pytest.raises(InputError, match="do not belong together"):
        load(task, own_t5)("<extra_id_0>")


@pytest.mark.parametrize("method", ["save_pretrained", "export"])
def test_a_written_folder_stands_alone(task, own_t5, tmp_path, method):
    save_sentence_files(own_t5, dense(), ("Normalize", None), model={"prompts": {"query": "Hello "}})
    options = {**TASKS[task], **({"prompt_name": "query"} if task == SENTENCES else {})}
    pipe = load(task, own_t5, truncation=True, max_input_tokens=12, **options)
    getattr(pipe, method)(tmp_path / "written")
    shutil.rmtree(own_t5)
    found = build_pipeline(model=tmp_path / "written", device="cpu")(TEXTS[1])
    assert found["truncated"]
    assert_same(found, pipe(TEXTS[1]))


def test_pickles_as_its_config(pipe):
    assert_same(pickle.loads(pickle.dumps(pipe))("fox"), pipe("fox"))


@pytest.mark.parametrize("given", [None, FEATURES, SENTENCES])
def test_modelscopes_t5_configuration_builds_unchanged(t5, own_t5, test_data, given):
    (own_t5 / "configuration.json").symlink_to(test_data / "configs" / "t5-mengzi-base.configuration.json")
    options, text = TASKS[given or TEXT2TEXT], "中国的首都<extra_id_0>"
    pipe, expected = load(given, own_t5, **options), load(given or TEXT2TEXT, t5, **options)(text)
    assert pipe.task == (given or TEXT2TEXT)
    assert_same(pipe(text), expected)
    if given is None:
        assert_same(pipe({"input_text": text}), expected)


@pytest.mark.parametrize(
    ("wanted", "other", "message"),
    [
        (FEATURES, TEXT2TEXT, "needs a text encoder"),
        (TEXT2TEXT, FEATURES, "needs an encoder-decoder"),
        ("text-generation", FEATURES, "needs a model that generates"),
        (TEXT2TEXT, "text-generation", "needs an encoder-decoder"),
    ],
)
def test_a_model_of_another_kind_is_refused(t5, tiny_llama, wanted, other, message):
    model = load(other, tiny_llama if other == "text-generation" else t5).model
    with pytest.raises(ConfigError, match=message):
        build_pipeline(wanted, model)


@pytest.mark.parametrize("encoding", [FEATURES, SENTENCES])
def test_encoding_builds_and_loads_only_the_encoder(own_t5, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "cache"))
    assert list(load(encoding, own_t5).model.sessions) == ["encoder"]
    [manifest] = (tmp_path / "cache").rglob("manifest.json")
    assert sorted(json.loads(manifest.read_text())["files"]) == ["encoder.onnx", "encoder.onnx.data"]
    assert b"decoder" not in manifest.with_name("encoder.onnx").read_bytes()
