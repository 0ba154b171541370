"""sentence-transformers folders, against that library."""

import shutil

import numpy as np
import pytest

from modelyard.errors import ConfigError, ModelError
from tests.encoder_checkpoints import (
    FEATURES,
    SENTENCES,
    TEXTS,
    assert_close,
    dense,
    load,
    save_bert,
    save_sentence_files,
    save_t5,
    write_json,
)
from tests.generation.helpers import edit_json

SWITCHES = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
PROMPTS = {"prompts": {"query": "Hello there: ", "passage": "the fox "}}
NORMALIZE = ("Normalize", None)


def pooling(*chosen, **settings):
    return {**{f"pooling_mode_{switch}": switch in chosen for switch in SWITCHES}, **settings}


FOLDERS = {
    **{switch: {"pooling": pooling(switch)} for switch in SWITCHES},
    "every pooling at once": {"pooling": pooling(*SWITCHES)},
    "normalize": {"steps": [NORMALIZE]},
    "dense": {"steps": [dense(), dense(12, 8, "linear.Identity", bias=False), NORMALIZE]},
    "dense after normalize": {"steps": [NORMALIZE, dense(activation="activation.ReLU")]},
    "default prompt": {"model": {**PROMPTS, "default_prompt_name": "query"}},
    "prompt left out": {
        "pooling": pooling(*SWITCHES, include_prompt=False),
        "model": {**PROMPTS, "default_prompt_name": "query"},
    },
    "length limit": {"max_seq_length": 8},
    "lower case": {"do_lower_case": True},
    "truncate_dim": {"steps": [NORMALIZE], "model": {"truncate_dim": 5}},
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    save_bert(root / "bert")
    write_json(root / "bert" / "tokenizer_config.json", {"do_lower_case": False})
    save_t5(root / "t5", auto_class="AutoModelForTextEncoding")
    return root


@pytest.fixture
def folder(encoders, tmp_path):
    return shutil.copytree(encoders / "bert", tmp_path / "model")


def library_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def assert_same_vectors(folder, texts=TEXTS, **options):
    found = np.stack([result["text_embedding"] for result in load(SENTENCES, folder)(texts, **options)])
    assert_close(found, library_model(folder).encode(texts, **options))


@pytest.mark.parametrize(
    ("encoder", "case"),
    [("bert", case) for case in FOLDERS] + [("t5", case) for case in ("dense", "prompt left out", "length limit")],
)
def test_follows_a_folder_in_the_old_layout_and_in_the_new(encoders, tmp_path, encoder, case):
    old, settings = shutil.copytree(encoders / encoder, tmp_path / "old"), dict(FOLDERS[case])
    save_sentence_files(old, *settings.pop("steps", ()), **settings)
    library_model(old).save(str(tmp_path / "new"), create_model_card=False)
    assert_same_vectors(old)
    assert_same_vectors(tmp_path / "new")


@pytest.mark.parametrize("encoder", ["bert", "t5"])
def test_a_plain_checkpoint_gets_mean_pooling(encoders, encoder):
    assert_same_vectors(encoders / encoder)


def test_lowering_the_case_leaves_special_tokens_whole(folder):
    save_sentence_files(folder, do_lower_case=True)
    assert_same_vectors(folder, ["The FOX [SEP] The Dog [MASK]"])


def test_lowering_the_case_gives_no_final_sigma(folder):
    pieces = (folder / "vocab.txt").read_text("utf-8").split("\n")
    (folder / "vocab.txt").write_text("\n".join([*pieces[:-2], "λησ", "λης"]), "utf-8")
    save_sentence_files(folder, do_lower_case=True)
    assert_same_vectors(folder, ["The ΛΗΣ", "The λης"])


def test_a_folder_that_states_no_length_limit_is_not_cut(encoders, tmp_path):
    folder = shutil.copytree(encoders / "t5", tmp_path / "model")
    save_sentence_files(folder, max_seq_length=None)
    assert_same_vectors(folder, ["the " * 520 + "fox " * 30])


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_name": "passage"},
        {"prompt_name": "document"},  # the library gives every model this one, and "query"
        {"prompt": "She sells "},
        {"prompt": ""},
        {"truncate_dim": 7, "normalize_embeddings": True},
    ],
    ids=str,
)
def test_takes_the_options_of_encode(folder, options):
    model = {**PROMPTS, "default_prompt_name": "query", "truncate_dim": 20}
    save_sentence_files(folder, pooling=pooling("mean_tokens", include_prompt=False), model=model)
    assert_same_vectors(folder, **options)


def test_a_calls_prompt_replaces_the_pipelines(folder):
    save_sentence_files(folder, model=PROMPTS)
    pipe = load(SENTENCES, folder, prompt_name="query")
    assert_close(pipe("dog", prompt="the fox ")["text_embedding"], pipe("dog", prompt_name="passage")["text_embedding"])
    with pytest.raises(ConfigError, match="not both"):
        pipe("dog", prompt="a", prompt_name="query")
    with pytest.raises(ConfigError, match="Did you mean 'query'"):
        load(SENTENCES, folder, prompt_name="qeury")


def test_the_prompt_does_not_pass_through_earlier_preprocessors(folder):
    save_sentence_files(folder, pooling=pooling("mean_tokens", include_prompt=False))
    pipe = load(SENTENCES, folder, preprocessor=[lambda row: row["title"]], prompt="the fox ")
    assert_close(pipe({"title": "dog"})["text_embedding"], library_model(folder).encode("dog", prompt="the fox "))


@pytest.mark.parametrize(
    ("steps", "settings", "message"),
    [
        ([("LayerNorm", {"dimension": 32})], {}, "LayerNorm"),
        ([dense(activation="activation.Softmax")], {}, "Softmax"),
        ([dense(inputs=20)], {}, "takes 20"),
        ([("Dense", {**dense()[1], "use_residual": True})], {}, "use_residual"),
        ([("Normalize", {"module_input_name": "token_embeddings"})], {}, "module_input_name"),
        ([], {"pooling": {"pooling_mode": "median"}}, "pooling_mode"),
        ([], {"model": {"model_type": "SparseEncoder"}}, "model_type"),
        ([], {"model": {"default_prompt_name": "absent"}}, "default_prompt_name"),
        ([], {"transformer_task": "fill-mask"}, "transformer_task"),
        ([], {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs"),
        ([], {"tokenizer_args": {"model_max_length": 4}}, "tokenizer_args"),
        ([], {"query_length": 4, "query_expansion": {"strategy": "fixed"}}, "query_expansion"),
    ],
)
def test_what_would_not_be_followed_is_refused(folder, steps, settings, message):
    save_sentence_files(folder, *steps, **settings)
    with pytest.raises(ModelError, match=message):
        load(SENTENCES, folder)("fox")
    assert load(FEATURES, folder)("fox")["text_embedding"].shape == (3, 32)


@pytest.mark.parametrize(
    "modules",
    [
        {"type": "Pooling"},
        [{"type": "sentence_transformers.models.Transformer"}],
        [{"type": "sentence_transformers.models.Transformer", "path": ""}],
        [{"type": "custom.Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}],
        [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "../1_Pooling"}],
    ],
)
def test_a_wrong_list_of_modules_is_refused(folder, modules):
    save_sentence_files(folder)
    write_json(folder / "modules.json", modules)
    with pytest.raises(ModelError, match=r"modules\.json"):
        load(SENTENCES, folder)


def test_a_prompt_may_be_null(folder):
    save_sentence_files(folder)
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": None}, default_prompt_name="query")
    assert_same_vectors(folder)
