import numpy as np
import pytest
import torch
import transformers as hf

from modelyard.errors import ModelError
from modelyard.generation import GenerationOptions, Request
from modelyard.generation.sampling import candidates
from tests.generation.helpers import load, reference_logits, reference_model

WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
}
ALL_FILTERS = {"temperature": 1.6, "top_k": 12, "top_p": 0.9, "min_p": 0.05}


def reference_probabilities(scores, options):
    scores = torch.tensor(scores[None])
    for name, warper in WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    return scores.softmax(-1)[0].numpy()


def first_token(scores, **options):
    search = Request([0], GenerationOptions(**options), 100).search
    search.advance(np.array([scores], np.float32))
    return search.live[0][-1]


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": value} for value in (0.3, 5.0)),
        *({"top_k": value} for value in (1, 7, 200, 1000)),
        *({"top_p": value} for value in (0.0, 0.3, 0.95)),
        *({"min_p": value} for value in (0.02, 0.5, 1.0)),
        ALL_FILTERS,
    ],
    ids=str,
)
def test_each_filter_leaves_transformers_distribution(options):
    for scores in np.random.default_rng(0).normal(scale=2, size=(20, 200)).astype(np.float32):
        scores[:5] = -np.inf
        tokens, weights = candidates(scores, GenerationOptions(**{"top_k": 0, **options}))
        expected = reference_probabilities(scores, options)
        assert tokens.tolist() == np.flatnonzero(expected).tolist()
        np.testing.assert_allclose(weights / weights.sum(), expected[tokens], rtol=1e-4)


def test_draws_follow_the_distribution():
    scores, draws = np.random.default_rng(1).normal(scale=2, size=30).astype(np.float32), 4000
    tokens = [first_token(scores, seed=seed, **ALL_FILTERS) for seed in range(draws)]
    expected = reference_probabilities(scores, ALL_FILTERS)
    deviation = np.sqrt(expected * (1 - expected) / draws)
    assert (np.abs(np.bincount(tokens, minlength=30) / draws - expected) <= 4 * deviation).all()


@pytest.mark.filterwarnings("error")
def test_a_vanishing_temperature_is_greedy():
    assert first_token([1, 30, -30, 29.99], temperature=1e-320) == 1


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"num_beams": 2}], ids=str)
def test_logits_that_are_not_finite_are_an_error(options, value):
    with pytest.raises(ModelError, match="not finite"):
        first_token([1, 2, value, 3], **options)


def test_several_samples_differ_and_are_ranked_by_their_mean_log_probability(tiny_llama):
    pipe, reference = load(tiny_llama, eos_token_id=[]), reference_model(tiny_llama)
    result = pipe("Hi", do_sample=True, seed=0, num_return_sequences=4, max_new_tokens=6)
    ids, sequences = pipe.tokenizer.encode("Hi"), result["sequences"]
    expected = []
    for tokens in (each["token_ids"] for each in sequences):
        logits = torch.tensor(reference_logits(reference, ids + tokens)[len(ids) - 1 : -1])
        expected.append(float(logits.log_softmax(-1)[range(6), tokens].mean()))

    assert len({tuple(each["token_ids"]) for each in sequences}) == 4
    assert [each["score"] for each in sequences] == pytest.approx(expected, abs=1e-4)
    assert expected == sorted(expected, reverse=True)
    assert result["token_ids"] == sequences[0]["token_ids"]
    assert result["usage"]["completion_tokens"] == 24
