import shutil

import pytest

from modelyard.errors import InputError
from tests.checkpoints import CHAT_TEMPLATE, CORPUS, save_causal, tiny_tokenizer
from tests.generation.helpers import (
    EOS,
    dictate,
    edit_json,
    load,
    reference_model,
    reference_tokens,
    sentencepiece_backend,
    streamed,
)

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def pipe(tiny_llama):
    return load(tiny_llama)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def say(pipe, text, *then):
    tokens = pipe.tokenizer.encode(text, add_special_tokens=False)
    dictate(pipe, [*tokens, *then, EOS])
    return tokens


def test_a_result_holds_the_continuation_without_its_end_token(pipe):
    tokens, read = say(pipe, " a time"), len(pipe.tokenizer.encode("Once upon"))
    assert pipe("Once upon") == {
        "text": " a time",
        "token_ids": tokens,
        "finish_reason": "stop",
        "usage": {"prompt_tokens": read, "completion_tokens": len(tokens), "total_tokens": read + len(tokens)},
        "truncated": False,
    }


@pytest.mark.parametrize("continuation", [" a time", ""])
def test_return_full_text_puts_the_prompt_first(pipe, continuation):
    say(pipe, continuation)
    assert "".join(streamed(pipe, "Once upon", return_full_text=True)) == "Once upon" + continuation


def test_a_conversation_is_one_input(pipe, tiny_llama):
    ids = tiny_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    result = pipe(HELLO, max_new_tokens=8)
    assert result["token_ids"] == reference_tokens(reference_model(tiny_llama), ids, max_new_tokens=8)
    assert result["usage"]["prompt_tokens"] == len(ids)
    assert pipe([HELLO, "Hi"], max_new_tokens=8) == [result, pipe("Hi", max_new_tokens=8)]


@pytest.mark.parametrize(("limit", "text"), [(2, ""), (3, "你"), (5, "你"), (9, "你好 "), (99, "你好 😸")])
def test_the_bytes_of_an_unfinished_character_are_held_back(pipe, limit, text):
    say(pipe, "你好 😸")
    assert "".join(streamed(pipe, "Hi", max_new_tokens=limit)) == text


def test_sentencepiece_keeps_its_spaces_at_the_join_too(folder):
    sentencepiece_backend().save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", drop=["added_tokens_decoder"])
    pipe = load(folder)
    tokens = say(pipe, "a time 你好 there")
    assert pipe.tokenizer.decode(tokens) == "a time 你好 there"
    assert "".join(streamed(pipe, "Once upon")) == " a time 你好 there"


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "345"}, "12", "stop"),
        ({"stop": ["6", "23"]}, "1", "stop"),
        ({"stop": "1"}, "", "stop"),
        ({"stop": "567"}, "123456", "stop"),
        ({"stop": "345", "max_new_tokens": 4}, "1234", "length"),
        ({"stop": "345", "max_new_tokens": 5}, "12", "stop"),
        ({"stop": ["Hi", "i1"], "max_new_tokens": 3}, "123", "length"),
    ],
    ids=str,
)
def test_no_part_of_a_stop_string_is_sent_and_a_false_start_is_released(pipe, options, text, reason):
    say(pipe, "123456")
    assert "".join(streamed(pipe, "Hi", **options)) == text
    assert pipe("Hi", **options)["finish_reason"] == reason


def test_a_stop_string_may_spell_a_special_token(pipe):
    say(pipe, "12<|end|>34")
    assert "".join(streamed(pipe, "Hi", stop="<|end|>")) == "12"


@pytest.mark.parametrize("stop", [None, "never said"])
@pytest.mark.parametrize("end", [EOS, 3])
def test_each_of_the_checkpoints_end_tokens_ends_generation(folder, end, stop):
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, 3])
    pipe = load(folder)
    dictate(pipe, [50, end, 60])
    result = pipe("Hi", stop=stop)
    assert (result["token_ids"], result["finish_reason"]) == ([50], "stop")


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    save_causal(folder, "gpt2", n_positions=1024)
    return load(folder, eos_token_id=[])


def prompt_of(length):
    return "1" * (length - 1)  # a token for each digit, after BOS


@pytest.mark.parametrize(
    ("length", "options", "written"),
    [(5, {}, 256), (1020, {"max_new_tokens": 20}, 4), (1024, {}, 0), (5, {"max_length": 8}, 3)],
)
def test_a_limit_ends_generation_with_length(gpt2, length, options, written):
    result = gpt2(prompt_of(length), **options)
    assert result["usage"] == {"prompt_tokens": length, "completion_tokens": written, "total_tokens": length + written}
    assert (result["finish_reason"], result["truncated"]) == ("length", False)


@pytest.mark.parametrize(
    ("length", "options", "message"), [(1025, {}, "1,025 tokens.* 1,024"), (9, {"max_length": 9}, "9 tokens.*=9")]
)
def test_a_prompt_that_is_too_long_is_refused_with_both_numbers(gpt2, length, options, message):
    with pytest.raises(InputError, match=message):
        gpt2(prompt_of(length), **options)


@pytest.mark.parametrize("length", [256, 257, 900])
def test_truncation_keeps_bos_and_the_end_and_leaves_room_to_answer(pipe, length):
    text = ("0123456789" * 90)[: length - 1]
    result = pipe(text, truncation=True, max_new_tokens=10)
    assert result == {**pipe(text[-245:], truncation=True, max_new_tokens=10), "truncated": True}
    assert result["usage"] == {"prompt_tokens": 246, "completion_tokens": 10, "total_tokens": 256}


@pytest.mark.parametrize("template_adds_bos", [True, False])
def test_truncation_leaves_bos_to_the_chat_template(folder, template_adds_bos):
    if template_adds_bos:
        edit_json(folder / "tokenizer.json", post_processor=None)
    else:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.removeprefix("{{ bos_token }}"))
    pipe = load(folder)
    prompt = pipe.preprocess([{"role": "user", "content": "1" * 300}], pipe.Options(truncation=True))
    assert (prompt.tokens[0] == 1, len(prompt.tokens)) == (template_adds_bos, 128)


def test_an_empty_prompt_is_bos_alone_or_an_error(pipe, folder):
    edit_json(folder / "tokenizer.json", post_processor=None)
    assert load(folder)("", max_new_tokens=4) == pipe("", max_new_tokens=4)
    assert pipe("", max_new_tokens=4)["usage"]["prompt_tokens"] == 1

    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        edit_json(folder / name, drop=["bos_token", "bos_token_id"])
    with pytest.raises(InputError, match="prompt is empty"):
        load(folder)("")


def test_a_tokenizer_that_outgrows_the_model_is_reported(tmp_path):
    save_causal(tmp_path, vocab_size=100)
    with pytest.raises(InputError, match="do not belong together"):
        load(tmp_path)("Once upon a time")


@pytest.mark.parametrize(("bad", "options"), [(5, {}), ("1" * 300, {}), ("1" * 30, {"max_length": 20})])
def test_a_bad_item_is_named_and_can_be_passed_over(pipe, bad, options):
    say(pipe, "ok")
    with pytest.raises(InputError, match="Input 1"):
        pipe(["a", bad, "b"], **options)
    assert pipe.model.engine.active == 0
    first, error, last = pipe(["a", bad, "b"], on_error="return", **options)
    assert (first["text"], error.index, last["text"]) == ("ok", 1, "ok")


@pytest.mark.parametrize(("bad", "options"), [("1" * 300, {}), ("1" * 30, {"max_length": 20})], ids=["model", "option"])
def test_a_prompt_that_is_too_long_is_found_before_any_work(pipe, bad, options):
    decoder = dictate(pipe, [EOS])
    with pytest.raises(InputError):
        pipe(["a", bad], **options)
    with pytest.raises(InputError):
        pipe.stream_generate(bad, **options)
    assert decoder.steps == 0


def test_a_lazy_input_is_read_only_a_little_ahead(pipe):
    prompts = iter(CORPUS * 100)
    results = pipe(prompts, batch_size=2, max_new_tokens=3)
    assert [next(results) for _ in CORPUS] == pipe(CORPUS, max_new_tokens=3)
    assert len(list(prompts)) > 380
    results.close()
    assert pipe.model.engine.active == 0


def test_a_seed_repeats_beside_other_requests_and_no_seed_does_not(pipe):
    options = {"temperature": 1.0, "max_new_tokens": 20, "min_new_tokens": 20}
    alone = pipe("Hi", seed=0, **options)
    neighbour = pipe.stream_generate("Once", seed=0, temperature=1.0, min_new_tokens=100)
    next(neighbour)
    assert pipe(["Hello", "Hi"], seed=0, **options)[1] == alone
    assert pipe.model.engine.active == 1
    assert pipe("Hi", seed=1, **options) != alone
    assert len({tuple(result["token_ids"]) for result in pipe(["Hi"] * 4, **options)}) == 4
