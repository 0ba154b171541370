"""Prefix reuse changes how many tokens are computed, and nothing else."""

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError
from modelyard.generation.prefixes import BLOCK_TOKENS, Prefixes
from modelyard.models.backends.onnx.graph_decoder import GraphDecoder
from modelyard.models.backends.onnx.paged_decoder import PagedDecoder
from modelyard.runtime.buffers import Buffer
from tests.checkpoints import CAUSAL, CORPUS, HYBRIDS, save_causal
from tests.encoder_checkpoints import save_t5
from tests.generation.helpers import load
from tests.gpus import pretend_driver

SYSTEM = {"role": "system", "content": CORPUS[0] + CORPUS[1]}


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each step has computed."""
    counts = []
    for kind in (GraphDecoder, PagedDecoder):

        def counting(self, feeds, step=kind.step):
            counts.append(sum(len(feed.tokens) for feed in feeds))
            return step(self, feeds)

        monkeypatch.setattr(kind, "step", counting)
    return counts


def converse(pipe):
    messages, results = [SYSTEM], []
    for text in ("Hello there!", "And the fox?", "Why?"):
        messages.append({"role": "user", "content": text})
        results.append(pipe(messages, max_new_tokens=12, num_return_sequences=1))
        messages.append({"role": "assistant", "content": results[-1]["text"]})
    return results


def assert_same(results, expected):
    assert [each["token_ids"] for each in results] == [each["token_ids"] for each in expected]
    scores = [[each["sequences"][0]["score"] for each in side] for side in (results, expected)]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("model_type", [name for name in CAUSAL if name not in HYBRIDS])
def test_a_conversation_is_the_same_with_and_without_reuse(tmp_path, model_type, fed, kernels):
    save_causal(tmp_path, model_type)
    expected, without = converse(load(tmp_path, prefix_cache_mb=0, kernels=kernels)), sum(fed)
    fed.clear()
    assert_same(converse(load(tmp_path, kernels=kernels)), expected)
    assert sum(fed) < 0.7 * without


def test_the_copies_that_a_gpu_would_make_give_the_same(tiny_llama, monkeypatch):
    expected = converse(load(tiny_llama, prefix_cache_mb=0))
    pretend_driver(monkeypatch)
    monkeypatch.setattr("modelyard.models.backends.onnx.graph_decoder.allocate", Buffer)
    assert_same(converse(load(tiny_llama, kernels="portable")), expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"temperature": 1, "seed": 0, "num_return_sequences": 2}])
def test_a_batch_shares_a_system_prompt(tiny_llama, options, fed, kernels):
    chats = [[SYSTEM, {"role": "user", "content": text[:20]}] for text in CORPUS]
    pipe = load(tiny_llama, max_new_tokens=20, kernels=kernels, **options)
    expected = load(tiny_llama, max_new_tokens=20, prefix_cache_mb=0, **options)(chats)
    pipe(chats[0])
    fed.clear()
    results = pipe(chats)
    assert [each["token_ids"] for each in results] == [each["token_ids"] for each in expected]
    assert fed[0] < sum(each["usage"]["prompt_tokens"] for each in results) / 2


def test_a_long_prompt_is_fed_in_small_parts_beside_a_stream(tmp_path, fed):
    save_causal(tmp_path, max_position_embeddings=1024)
    pipe = load(tmp_path, prompt_lookup_num_tokens=0, eos_token_id=[])
    stream = pipe.stream_generate("Hi", max_new_tokens=50)
    next(stream)
    assert pipe("x" * 500, max_new_tokens=1)["usage"]["prompt_tokens"] > 500
    assert max(fed) == 128


def test_a_model_with_a_source_has_no_prefixes(tmp_path):
    save_t5(tmp_path)
    with pytest.raises(ConfigError, match="no use for 'prefix_cache_mb'"):
        build_pipeline("text2text-generation", tmp_path, prefix_cache_mb=10)


class Lists:
    """A slot is a list of tokens, and a token's state is the sum of those so far."""

    def read(self, slot, start, stop):
        return np.cumsum(slot)[start:stop].copy()

    def restore(self, slot, parts):
        slot += np.diff(np.concatenate(parts), prepend=0).tolist()

    def discard(self, part):
        pass


@pytest.mark.parametrize("blocks", [0, 1, 3, 20])
def test_any_traffic_stays_within_the_bound_and_recalls_only_the_truth(blocks):
    random, bound = np.random.default_rng(blocks), blocks * BLOCK_TOKENS * 8 + 7
    prefixes, history = Prefixes(Lists(), bound), [[]]
    for _ in range(300):
        earlier = history[random.integers(len(history))]
        tokens = earlier[: random.integers(len(earlier) + 1)] + random.integers(0, 3, random.integers(1, 60)).tolist()
        history.append(tokens)
        count = prefixes.recall(slot := [], tokens)
        assert slot == tokens[:count]
        assert count < len(tokens)
        prefixes.keep(tokens, tokens, len(tokens))
        assert prefixes.size <= bound
        assert prefixes.recall([], [*tokens, 0]) == min(blocks, len(tokens) // BLOCK_TOKENS) * BLOCK_TOKENS


def test_the_end_of_the_least_recently_used_sequence_goes_first():
    prefixes = Prefixes(Lists(), 5 * BLOCK_TOKENS * 8)
    a, b, c = ([token] * (2 * BLOCK_TOKENS + 1) for token in (1, 2, 3))
    for tokens in (a, b, a, c):
        prefixes.keep(tokens, tokens, len(tokens))
    assert [prefixes.recall([], tokens) // BLOCK_TOKENS for tokens in (a, b, c)] == [2, 1, 2]
