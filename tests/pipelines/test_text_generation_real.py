"""Published checkpoints, against transformers."""

import numpy as np
import pytest

from modelyard.errors import InputError
from modelyard.preprocessors import TextPreprocessor
from tests.generation.helpers import (
    EOS,
    GPT2,
    SMOLLM2,
    dictate,
    kl_divergence,
    load,
    reference_model,
    reference_tokens,
    streamed,
)

pytestmark = pytest.mark.real

PROMPTS = ["Hi", "The quick brown fox jumps over the"]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
MOST_KL = {GPT2: {"int8": 0.01}, SMOLLM2: {"fp16": 0.001, "int8": 0.01, "int4": 0.15}}
AWKWARD = [
    "In 2024, 1234567 people paid $3.50",
    "  two  spaces \n\n\ttab\r\n ",
    "你好，世界。こんにちは",
    "😸 👩‍👩‍👧 é e\u0301",
    "it's<|endoftext|> they'LL",
]


@pytest.fixture(scope="module", params=[GPT2, SMOLLM2])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def pipe(name):
    with load(name, max_new_tokens=10) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def reference(name):
    return reference_model(name)


@pytest.fixture(scope="module")
def saved_again(reference, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved-again")
    reference.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    yield folder
    (folder / "model.safetensors").unlink()  # pytest keeps the folders of its last runs


def test_greedy_tokens_are_transformers(pipe, reference, tokenizer):
    expected = [reference_tokens(reference, tokenizer.encode(prompt), max_new_tokens=10) for prompt in PROMPTS]
    assert [result["token_ids"] for result in pipe(PROMPTS)] == expected
    assert "".join(streamed(pipe, PROMPTS[1])) == tokenizer.decode(expected[1])


def test_a_conversation_is_answered_as_by_transformers_or_refused(pipe, reference, tokenizer):
    if tokenizer.chat_template is None:
        with pytest.raises(InputError, match="no chat template"):
            pipe(CHAT)
        return
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    result = pipe(CHAT)
    assert result["token_ids"] == reference_tokens(reference, ids, max_new_tokens=10)
    assert (result["usage"]["prompt_tokens"], result["finish_reason"]) == (len(ids), "stop")
    assert "Paris" in result["text"]


def test_prompts_are_tokenised_as_by_transformers(pipe, tokenizer, saved_again):
    expected = [tokenizer.encode(text) for text in AWKWARD]
    for preprocessor in (TextPreprocessor(saved_again), pipe.preprocessor):
        assert [preprocessor(text)["input_ids"][0].tolist() for text in AWKWARD] == expected


def test_tokenizer_json_decides_how_spaces_before_digits_are_split(pipe, name):
    """transformers 5's AutoTokenizer drops SmolLM2's rule for digits, with which that model was trained."""
    from transformers import PreTrainedTokenizerFast

    text = "a  1   22\t333\n\n4 ½²"
    assert pipe.preprocessor(text)["input_ids"][0].tolist() == PreTrainedTokenizerFast.from_pretrained(name).encode(
        text
    )


def test_a_checkpoint_that_transformers_saved_again_gives_the_same_results(pipe, tokenizer, saved_again):
    inputs = [*PROMPTS, CHAT] if tokenizer.chat_template else PROMPTS
    with load(saved_again, max_new_tokens=10) as again:
        assert again(inputs) == pipe(inputs)


def test_a_limit_at_any_token_sends_only_whole_characters(pipe, tokenizer, monkeypatch):
    monkeypatch.setattr(pipe.model, "engine", pipe.model.engine)  # to be put back
    tokens = tokenizer.encode("你好 😸")
    dictate(pipe, [*tokens, EOS])
    for limit in range(1, len(tokens) + 1):
        assert "".join(streamed(pipe, "Hi", max_new_tokens=limit)) == tokenizer.decode(tokens[:limit]).rstrip("\ufffd")


def test_lower_precisions_keep_their_quality_on_wikitext(name, pipe, test_data):
    ids = pipe.tokenizer.encode((test_data / "text" / "wikitext-2-head.txt").read_text("utf-8")[:4000])[:256]
    exact = pipe.model.logits(ids)
    for precision, most in MOST_KL[name].items():
        with load(name, precision=precision) as lower:
            logits = lower.model.logits(ids)
        assert not np.array_equal(logits, exact)  # fp16 changes only the smallest weights of a bf16 checkpoint
        assert kl_divergence(exact, logits) <= most, precision
