"""The shortlisted head gives the exact head's best tokens, or hands over to it."""

import numpy as np
import pytest

from modelyard.errors import ModelError
from modelyard.generation import Feed
from modelyard.generation.decoder import EXACT_BEST
from tests.checkpoints import CORPUS, save_causal
from tests.generation.helpers import edit_weights, load, random_tokens, reference_tokens

IDS = random_tokens(40)
VOCABULARY = 8192


def both_ways(pipe):
    decoder = pipe.model._new_decoder()
    [slot] = decoder.open([None])
    return pipe.model.logits(IDS), decoder.step([Feed(slot, IDS, len(IDS), best_only=True)])


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_the_best_logits_are_exact_and_the_rest_are_rough(tmp_path, model_type):
    save_causal(tmp_path, model_type, vocab_size=VOCABULARY)
    exact, quick = both_ways(load(tmp_path))
    best = np.argsort(-exact)[:, :EXACT_BEST]
    np.testing.assert_array_equal(np.argsort(-quick)[:, :EXACT_BEST], best)
    np.testing.assert_allclose(*(np.take_along_axis(each, best, 1) for each in (quick, exact)), atol=1e-5)
    assert (np.abs(quick - exact).max(axis=1) > 1e-3).all()


def test_tokens_too_close_for_eight_bits_go_through_the_exact_head(tmp_path):
    def crowd(tensors):
        head = tensors["lm_head.weight"]
        head[:] = head[0] + head * 1e-3

    save_causal(tmp_path, vocab_size=VOCABULARY)
    edit_weights(tmp_path, crowd)
    np.testing.assert_allclose(*both_ways(load(tmp_path)), atol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"min_new_tokens": 9}, {"repetition_penalty": 5.0}, {"suppress_tokens": list(range(200, 8000))}]
)
def test_greedy_tokens_equal_transformers_under_any_rule(tmp_path, options):
    reference = save_causal(tmp_path, vocab_size=VOCABULARY)
    pipe = load(tmp_path, max_new_tokens=30, **options)
    expected = [
        reference_tokens(reference, pipe.tokenizer.encode(text), max_new_tokens=30, **options) for text in CORPUS
    ]
    assert [result["token_ids"] for result in pipe(CORPUS)] == expected


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_damaged_weight_is_an_error_and_not_text(tmp_path, precision, name):
    save_causal(tmp_path, vocab_size=VOCABULARY)
    edit_weights(tmp_path, lambda tensors: tensors[name].put(-5, np.nan))
    with pytest.raises(ModelError, match="not finite"):
        load(tmp_path, precision=precision)("Hi", max_new_tokens=1)
