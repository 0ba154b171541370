import numpy as np
import pytest
import torch
import transformers as hf

from modelyard.generation import GenerationOptions
from modelyard.generation.rules import rules_for
from tests.generation.helpers import load, reference_model, reference_tokens

VOCABULARY, MAX_LENGTH = 6, 14
BAD_WORDS = [[3], [0], [1, 2], [4, 4, 5]]

# The options, and transformers' processor for a prompt of n tokens.
RULES = [
    ({"repetition_penalty": 1.7}, lambda n: hf.RepetitionPenaltyLogitsProcessor(1.7)),
    ({"repetition_penalty": 0.5}, lambda n: hf.RepetitionPenaltyLogitsProcessor(0.5)),
    ({"no_repeat_ngram_size": 1}, lambda n: hf.NoRepeatNGramLogitsProcessor(1)),
    ({"no_repeat_ngram_size": 2}, lambda n: hf.NoRepeatNGramLogitsProcessor(2)),
    ({"no_repeat_ngram_size": 3}, lambda n: hf.NoRepeatNGramLogitsProcessor(3)),
    ({"bad_words_ids": BAD_WORDS}, lambda n: hf.NoBadWordsLogitsProcessor(BAD_WORDS, [0, 5])),
    ({"min_length": 6}, lambda n: hf.MinLengthLogitsProcessor(6, [0, 5])),
    ({"min_new_tokens": 4}, lambda n: hf.MinNewTokensLengthLogitsProcessor(n, 4, [0, 5])),
    ({"forced_bos_token_id": 0}, lambda n: hf.ForcedBOSTokenLogitsProcessor(0)),
    ({"forced_eos_token_id": [0, 5]}, lambda n: hf.ForcedEOSTokenLogitsProcessor(MAX_LENGTH, [0, 5])),
    ({"suppress_tokens": [1, 4, 99]}, lambda n: hf.SuppressTokensLogitsProcessor([1, 4, 99])),
    ({"begin_suppress_tokens": [1, 4]}, lambda n: hf.SuppressTokensAtBeginLogitsProcessor([1, 4], n)),
]


@pytest.mark.parametrize("prompt_length", [1, 3])
@pytest.mark.parametrize(("options", "processor"), RULES, ids=[str(options) for options, _ in RULES])
def test_each_rule_edits_scores_as_transformers_does(options, processor, prompt_length):
    random = np.random.default_rng(0)
    [rule] = rules_for(GenerationOptions(eos_token_id=[0, 5], **options), prompt_length, MAX_LENGTH)
    theirs = processor(prompt_length)
    for length in list(range(prompt_length, MAX_LENGTH)) * 10:
        tokens = random.integers(VOCABULARY, size=length).tolist()
        scores = random.normal(size=VOCABULARY).astype(np.float32)
        expected = theirs(torch.tensor([tokens]), torch.tensor(scores[None]))[0]
        if "bad_words_ids" in options and length < 3:
            continue  # transformers passes over a word that is longer than the whole sequence so far
        rule(tokens, scores)
        np.testing.assert_allclose(scores, expected, rtol=1e-6)


def test_the_defaults_need_no_rule():
    assert rules_for(GenerationOptions(eos_token_id=2), 3, 20) == []


@pytest.mark.parametrize("prompt", ["", "Once upon a time"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 40, "repetition_penalty": 0.6, "no_repeat_ngram_size": 2},
        {"max_length": 20, "forced_bos_token_id": 9, "forced_eos_token_id": 2, "begin_suppress_tokens": [*range(300)]},
        {"max_new_tokens": 20, "min_new_tokens": 7, "eos_token_id": [*range(200)]},
        {"max_new_tokens": 20, "min_length": 12, "eos_token_id": [*range(200)]},
        {"max_new_tokens": 20, "suppress_tokens": [*range(100)], "bad_words_ids": [[n] for n in range(100, 200)]},
    ],
    ids=" ".join,
)
def test_rules_together_give_transformers_tokens(tiny_llama, prompt, options):
    pipe = load(tiny_llama)
    expected = reference_tokens(reference_model(tiny_llama), pipe.tokenizer.encode(prompt), **options)
    assert pipe(prompt, **options)["token_ids"] == expected
