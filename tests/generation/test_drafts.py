"""Drafts change how many steps a result takes, and nothing else."""

import pytest

from modelyard.generation.drafts import Drafter
from modelyard.generation.scheduler import FULL_BATCH
from tests.checkpoints import CORPUS
from tests.generation.helpers import SMOLLM2, dictate, load


@pytest.mark.parametrize(
    ("tokens", "limit", "draft"),
    [
        ([1, 2, 3, 4], 7, []),
        ([1, 2, 3, 1], 7, []),  # one token is too weak a match
        ([1, 2, 3, 4, 5, 1, 2], 7, [3, 4]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], 3, [5, 6, 7]),
        ([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4], 1, [5]),  # the longer match, not the later
        ([1, 2, 1, 2, 1, 2], 7, [1, 2, 1, 2]),
    ],
)
def test_a_draft_is_what_followed_the_match(tokens, limit, draft):
    assert Drafter().propose(tokens, limit) == draft


def test_misses_silence_short_matches_until_a_draft_hits():
    drafter, tokens = Drafter(), [1, 2, 3, 4, 5, 1, 2]
    drafter.record(0, 2)
    drafter.record(0, 1)
    assert drafter.propose(tokens, 7) == []
    drafter.record(1, 2)
    assert drafter.propose(tokens, 7) == [3, 4]


@pytest.mark.parametrize("seed", range(6))
def test_results_are_the_same_with_and_without_drafts(tiny_llama, seed, monkeypatch):
    """With a handful of tokens to choose from, the text repeats in part, so that drafts both hit and miss."""
    outcomes = []
    record = Drafter.record
    monkeypatch.setattr(Drafter, "record", lambda self, *counts: (outcomes.append(counts[0]), record(self, *counts)))
    sampling = {"temperature": 0.7, "seed": seed} if seed % 2 else {"repetition_penalty": 1.2}
    pipe = load(tiny_llama, max_new_tokens=60, suppress_tokens=[*range(100), *range(104, 384)], **sampling)
    prompts = [text[: 9 + 7 * seed] for text in CORPUS[:3]]
    assert pipe(prompts) == pipe(prompts, prompt_lookup_num_tokens=0)
    assert 0 in outcomes
    assert max(outcomes) > 1


@pytest.mark.parametrize(("streams", "longest", "steps"), [(1, 7, range(8, 14)), (1, 0, [48]), (FULL_BATCH, 7, [48])])
def test_drafts_save_steps_unless_they_are_off_or_the_batch_is_full(tiny_llama, streams, longest, steps):
    pipe = load(tiny_llama, max_new_tokens=48, prompt_lookup_num_tokens=longest)
    decoder = dictate(pipe, [100, 101, 102] * 20)
    assert [result["token_ids"] for result in pipe(["Hi"] * streams)] == [[100, 101, 102] * 16] * streams
    assert decoder.steps in steps


def test_a_draft_never_passes_the_last_position(tiny_llama):
    pipe = load(tiny_llama, max_new_tokens=400, suppress_tokens=[*range(100), *range(101, 384)])
    result = pipe("Hi")
    assert (result["finish_reason"], result["usage"]["total_tokens"]) == ("length", pipe.model.max_positions)


@pytest.mark.real
def test_a_real_model_quotes_the_same_text_with_drafts():
    pipe = load(SMOLLM2, threads=2, max_new_tokens=24)
    prompt = f"{CORPUS[0]}\n{CORPUS[0]}\nOnce upon"
    assert "quick brown fox" in (result := pipe(prompt))["text"]
    assert result == pipe(prompt, prompt_lookup_num_tokens=0)
