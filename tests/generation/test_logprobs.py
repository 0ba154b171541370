"""Log-probabilities, penalties and biases, against transformers' logits."""

from collections import Counter

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, InputError
from modelyard.generation.search import log_softmax
from tests.checkpoints import CORPUS, save_causal
from tests.generation.helpers import reference_logits

LONG = " ".join(CORPUS)[:400]
LOADINGS = [{}, {"kernels": "portable"}, {"backend": "torch"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_causal(folder, max_position_embeddings=512)


def load(source, **keywords):
    return build_pipeline("text-generation", source[0], device="cpu", threads=1, max_new_tokens=8, **keywords)


def assert_right(entries, expected, count):
    assert len(entries) == len(expected)
    for entry, row in zip(entries, expected, strict=True):
        assert entry["logprob"] == pytest.approx(row[entry["token_id"]], abs=1e-3)
        assert [each["token_id"] for each in entry["top"]] == np.argsort(-row)[:count].tolist()
        assert [each["logprob"] for each in entry["top"]] == pytest.approx(np.sort(row)[::-1][:count], abs=1e-3)


@pytest.mark.parametrize("loading", LOADINGS, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5, "seed": 0, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"regex": "[a-f]{12}"},
    ],
    ids=str,
)
def test_they_are_transformers_whatever_chooses_the_tokens(source, loading, options):
    pipe = load(source, **loading, logprobs=3, prompt_logprobs=2, repetition_penalty=1.3, **options)
    texts = [LONG, "Once", LONG + " and on"]  # the last could start from the first one's cache
    for text, result in [*zip(texts, pipe(texts), strict=True), (LONG, pipe(LONG))]:
        prompt = pipe.tokenizer.encode(text)
        assert [each["token_id"] for each in result["prompt_logprobs"]] == prompt
        assert result["prompt_logprobs"][0]["logprob"] is None
        for each in result.get("sequences", [result]):
            expected = log_softmax(reference_logits(source[1], prompt + each["token_ids"]))
            assert [entry["token_id"] for entry in each["logprobs"]] == each["token_ids"]
            assert_right(each["logprobs"], expected[len(prompt) - 1 : -1], 3)
        assert_right(result["prompt_logprobs"][1:], expected[: len(prompt) - 1], 2)


def test_a_stream_gives_each_entry_once_and_then_all(source):
    pipe = load(source, logprobs=1, prompt_logprobs=0)
    *chunks, last = pipe.stream_generate("a b a b a b")
    early = [entry for chunk in chunks for entry in chunk["logprobs"]]
    assert early and early == last["logprobs"][: len(early)]  # noqa: PT018
    assert last["logprobs"] == pipe("a b a b a b")["logprobs"]
    assert chunks[0]["prompt_logprobs"] == last["prompt_logprobs"]


def test_chosen_tokens_are_listed_too(source):
    [entry] = load(source)("Once", max_new_tokens=1, logprobs=0, logprob_token_ids=[7, 9, 10**6])["logprobs"]
    assert sorted(each["token_id"] for each in entry["top"]) == [7, 9]


def test_a_prompt_that_leaves_no_room_is_refused(tmp_path):
    save_causal(tmp_path, max_position_embeddings=8)
    pipe = build_pipeline(model=tmp_path)
    text = next("a " * count for count in range(1, 9) if len(pipe.tokenizer.encode("a " * count)) >= 8)
    with pytest.raises(InputError):
        pipe(text, prompt_logprobs=0)


@pytest.mark.parametrize(("frequency", "presence"), [(1.5, 0), (0, 2), (-1, -0.5)])
def test_penalties_and_biases_are_openais(source, frequency, presence):
    pipe, bias = load(source, eos_token_id=[]), {40: 3.0, 41: -100}
    prompt, written = pipe.tokenizer.encode("a b a b"), []
    for _ in range(16):
        scores = reference_logits(source[1], prompt + written)[-1]
        for token, count in Counter(written).items():
            scores[token] -= count * frequency + presence
        scores[list(bias)] += list(bias.values())
        written.append(int(scores.argmax()))
    options = {
        "frequency_penalty": frequency,
        "presence_penalty": presence,
        "logit_bias": {str(k): v for k, v in bias.items()},
    }
    assert pipe("a b a b", max_new_tokens=16, **options)["token_ids"] == written


def test_a_bias_for_no_token_is_refused(source):
    with pytest.raises(ConfigError, match="logit_bias names the token"):
        load(source)("a", logit_bias={10**6: 1})


def test_chosen_tokens_need_a_list_to_be_in(source):
    with pytest.raises(ConfigError, match="needs logprobs"):
        load(source)("a", logprob_token_ids=[7])


def test_a_prompt_of_ids_is_read_as_it_is(source):
    pipe, ids = load(source), [70, 71, 71, 72]
    entries = pipe({"input_ids": ids}, prompt_logprobs=1)["prompt_logprobs"]
    assert [each["token_id"] for each in entries] == ids
    assert_right(entries[1:], log_softmax(reference_logits(source[1], ids))[:-1], 1)
    for wrong in ([], [-1], [10**6], [True], [[1]], "1"):
        with pytest.raises(InputError, match="Token ids should be"):
            pipe({"input_ids": wrong})
    with pytest.raises(InputError, match="whole prompt"):
        pipe({"input_ids": ids}, system="Be brief.")
