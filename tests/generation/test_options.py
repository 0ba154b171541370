import functools
import json
import shutil

import pytest

from modelyard.errors import ConfigError, ModelError, ModelyardWarning
from modelyard.generation import GenerationOptions
from tests.generation.helpers import edit_json, load, reference_model, reference_tokens

SAMPLES = {"do_sample": True, "temperature": 0.6}


def resolve(checkpoint, *levels):
    lowest = GenerationOptions.of_checkpoint(checkpoint, "generation_config.json")
    return GenerationOptions(**functools.reduce(GenerationOptions.overlay, levels, lowest))


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize(
    ("levels", "method"),
    [
        ([{}], "greedy"),
        ([{}, {"seed": 1}], "greedy"),
        ([{}, {"do_sample": True}], "sampling"),
        *(([{}, {key: 1}], "sampling") for key in ("temperature", "top_k", "top_p", "min_p")),
        ([{}, {"temperature": 0, "top_p": 0.9}], "greedy"),
        ([{}, {"temperature": 0, "do_sample": True}], "greedy"),
        ([{}, {"temperature": 0.7, "do_sample": False}], "greedy"),
        ([{}, {"temperature": None, "top_p": None}], "greedy"),
        ([{}, {"temperature": 0}, {"top_k": 5}], "sampling"),
        ([{}, {"do_sample": False}, {"temperature": 0.7}], "sampling"),
        ([{}, {"temperature": 0.7}, {"num_beams": 3}], "beams"),
        ([{"temperature": 0.6, "top_p": 0.9}], "greedy"),
        ([{"temperature": 0.6}, {"do_sample": None}], "greedy"),
        ([{"do_sample": True}, {"do_sample": None}], "sampling"),
        ([SAMPLES], "sampling"),
        ([SAMPLES, {"do_sample": False}], "greedy"),
        ([SAMPLES, {"temperature": 0}], "greedy"),
        ([SAMPLES, {"num_beams": 1}], "sampling"),
        ([SAMPLES, {"num_beams": 3}], "beams"),
        ([{"num_beams": 4}, {"temperature": 0}], "beams"),
        ([{"num_beams": 4}, {"top_p": 0.9}], "sampling"),
    ],
    ids=str,
)
def test_the_highest_level_that_chooses_a_method_wins(levels, method):
    options = resolve(*levels)
    assert ("sampling" if options.samples else "beams" if options.num_beams > 1 else "greedy") == method


@pytest.mark.parametrize(
    ("levels", "least", "most"),
    [
        ([{}], 0, 256),
        ([{"max_length": 30, "min_length": 15}], 5, 20),
        ([{"max_length": 30, "min_length": 15}, {"max_new_tokens": 99, "min_new_tokens": 0}], 0, 99),
        ([{"max_new_tokens": 99, "min_new_tokens": 9}, {"max_length": 30, "min_length": 15}], 5, 20),
        ([{}, {"min_new_tokens": 300}], 300, 300),
        ([{"max_length": 20}], 0, 256),  # transformers' own default, which old checkpoints spell out
        ([{}, {"max_length": 20}], 0, 10),
    ],
    ids=str,
)
def test_the_highest_level_that_gives_a_length_wins(levels, least, most):
    options = resolve(*levels)
    assert (max(0, options.least_tokens_after(10)), options.new_tokens_after(10)) == (least, most)


def test_keys_that_transformers_would_not_read_are_not_options():
    options = resolve({"seed": 42, "stop": "a", "do_sample": True})
    assert (options.seed, options.stop) == (None, ())


def test_each_level_overrides_those_below(folder):
    def length(call=None, **keywords):
        return len(load(folder, eos_token_id=[], **keywords)("Hi", **call or {})["token_ids"])

    edit_json(folder / "generation_config.json", max_new_tokens=1)
    assert length() == 1
    (folder / "configuration.json").write_text(json.dumps({"pipeline": {"max_new_tokens": 2}}))
    assert length() == 2
    config = {"pipeline": {"max_new_tokens": 3}}
    assert length(config=config) == 3
    assert length(config=config, max_new_tokens=4) == 4
    assert length({"max_new_tokens": 5}, config=config, max_new_tokens=4) == 5


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 20, "repetition_penalty": 0.5, "no_repeat_ngram_size": 2},
        {"max_length": 16, "num_beams": 3, "length_penalty": 2.0, "eos_token_id": [*range(30)]},
    ],
    ids=" ".join,
)
def test_the_checkpoints_settings_give_transformers_tokens(folder, settings):
    edit_json(folder / "generation_config.json", _from_model_config=False, **settings)
    pipe = load(folder)
    assert pipe("Hi")["token_ids"] == reference_tokens(reference_model(folder), pipe.tokenizer.encode("Hi"))


def test_an_old_checkpoint_keeps_its_settings_in_config_json(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=[*range(384)], num_return_sequences=1, typical_p=1.0)
    result = load(folder)("Hi")
    assert (result["token_ids"], result["finish_reason"]) == ([], "stop")
    assert "sequences" not in result


def test_the_checkpoints_stop_strings_apply():
    assert resolve({"stop_strings": "END"}).stop == ("END",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"typical_p": 0.5, "sequence_bias": [[[5], 1.0]]}, "sequence_bias, typical_p"),
        ({"do_sample": True, "num_beams": 2}, "beam search with sampling"),
    ],
)
def test_a_setting_that_is_not_honoured_warns_once(folder, settings, message):
    edit_json(folder / "generation_config.json", **settings)
    with pytest.warns(ModelyardWarning, match=message) as caught:
        pipe = load(folder)
    assert len(caught) == 1
    assert pipe("Hi", max_new_tokens=2)["token_ids"]  # a further warning would be an error


def test_an_invalid_setting_names_the_file(folder):
    edit_json(folder / "generation_config.json", top_p=7)
    with pytest.raises(ModelError, match=r"generation_config\.json: 'top_p' is 7"):
        load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "'temperature' is -1"),
        ({"temperature": float("nan")}, "'temperature' is nan"),
        ({"top_p": 1.5}, "'top_p'"),
        ({"max_new_tokens": 0}, "'max_new_tokens'"),
        ({"max_new_token": 5}, "Did you mean 'max_new_tokens'"),
        ({"stop": ""}, "'stop"),
        ({"seed": -1}, "'seed'"),
        ({"repetition_penalty": 0}, "'repetition_penalty'"),
        ({"bad_words_ids": [[]]}, "'bad_words_ids"),
        ({"num_beams": 65}, "'num_beams'"),
        ({"num_beams": 2, "temperature": 0.7}, "does not sample"),
        ({"num_beams": 2, "num_return_sequences": 3}, "needs as many beams"),
        ({"precision": "int8"}, "how the model is loaded"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_any_work(tiny_llama, options, message):
    pipe = load(tiny_llama)
    for start in (pipe, pipe.stream_generate, lambda text, **given: pipe(iter([text]), **given)):
        with pytest.raises(ConfigError, match=message):
            start("Hi", **options)
