import pytest

from modelyard.errors import ConfigError
from tests.encoder_checkpoints import TEXT2TEXT, TEXTS, V1_1, load, reference_tokens, save_t5
from tests.generation.helpers import edit_json, streamed

SUB_TASKS = {
    "summarization": {"prefix": "one after another: ", "min_length": 5, "max_length": 9, "num_beams": 4},
    "translation_en_to_de": {"prefix": "Hello: ", "max_length": 4},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    return folder, save_t5(folder, task_specific_params=SUB_TASKS, **V1_1)


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return load(TEXT2TEXT, checkpoint[0])


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 12},
        {"max_length": 7},
        {"max_new_tokens": 12, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"max_new_tokens": 12, "num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        {"max_new_tokens": 6, "forced_bos_token_id": 17},
    ],
    ids=str,
)
def test_a_batch_gets_transformers_tokens_and_text(checkpoint, pipe, options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint[0])
    for text, result in zip(TEXTS, pipe(TEXTS, **options), strict=True):
        source = tokenizer(text)["input_ids"]
        tokens = reference_tokens(checkpoint[1], source, **options)
        assert result["token_ids"] == tokens
        assert result["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        assert (result["usage"]["prompt_tokens"], result["usage"]["completion_tokens"]) == (len(source), len(tokens))


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 0}, {"temperature": 1.5, "seed": 1, "stop": "e"}])
def test_a_stream_adds_up_to_the_whole(pipe, options):
    assert "".join(streamed(pipe, TEXTS[1], max_new_tokens=40, suppress_tokens=range(90, 256), **options))


def test_a_sub_task_brings_its_prefix_and_its_options(pipe):
    searched = pipe("fox", sub_task="summarization", num_return_sequences=4)
    assert searched == pipe("one after another: fox", min_length=5, max_length=9, num_beams=4, num_return_sequences=4)
    result = pipe("fox", sub_task="summarization", num_beams=1)
    assert result == pipe("one after another: fox", max_length=9)
    assert (len(result["token_ids"]), result["finish_reason"]) == (8, "length")
    ending_at_once = {"eos_token_id": result["token_ids"][0], "num_beams": 1}
    assert len(pipe("fox", sub_task="summarization", **ending_at_once)["token_ids"]) >= 4
    assert pipe("fox", sub_task="summarization", min_length=0, **ending_at_once)["token_ids"] == []


def test_a_checkpoints_beams_stream_as_one_chunk_and_a_callers_are_refused(pipe):
    assert len(streamed(pipe, "fox", sub_task="summarization")) == 1
    with pytest.raises(ConfigError, match="no beams"):
        pipe.stream_generate("fox", num_beams=4)


def test_modelscopes_pipeline_names_choose_a_sub_task(checkpoint, pipe):
    assert load(TEXT2TEXT, checkpoint[0], type="translation_en_to_de")("fox") == pipe("Hello: fox", max_length=4)


def test_the_users_choices_win_over_a_sub_task(checkpoint, pipe):
    translating = load(TEXT2TEXT, checkpoint[0], sub_task="translation_en_to_de")
    assert translating("fox") == pipe("Hello: fox", max_length=4)
    assert translating("fox", max_new_tokens=6) == pipe("Hello: fox", max_new_tokens=6)
    assert translating("fox", sub_task="summarization") == pipe("fox", sub_task="summarization")
    assert translating("fox", sub_task=None, max_length=9) == pipe("fox", max_length=9)


def test_an_unknown_sub_task_names_the_nearest(checkpoint, pipe):
    with pytest.raises(ConfigError, match="Did you mean 'summarization'"):
        pipe("fox", sub_task="summarisation")
    with pytest.raises(ConfigError, match="Choose from: summarization, translation"):
        load(TEXT2TEXT, checkpoint[0], sub_task="x")


def test_a_fine_tunes_own_prefix_applies(pipe, tmp_path):
    save_t5(tmp_path, **V1_1)
    edit_json(tmp_path / "config.json", prefix="Hello: ")
    assert load(TEXT2TEXT, tmp_path)("fox", max_length=5) == pipe("Hello: fox", max_length=5)
