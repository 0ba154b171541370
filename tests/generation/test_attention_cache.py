"""The attention cache is a budget: requests wait or are set back, and each still gets the answer that it gets alone."""

import math

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, InputError
from modelyard.generation import GenerationOptions, Request
from modelyard.generation.decoder import Claim
from modelyard.generation.scheduler import Scheduler
from modelyard.kernels import support
from modelyard.runtime import block_pool
from modelyard.runtime.block_pool import BlockPool
from tests.checkpoints import CORPUS, HYBRIDS, save_causal
from tests.encoder_checkpoints import FEATURES, TEXT2TEXT, V1_1, random_rows, save_t5
from tests.encoder_checkpoints import load as load_task
from tests.generation.helpers import load, random_tokens

native = pytest.mark.skipif(not support().library, reason=support().reason)

BLOCK_MB = 2 * 2 * 2 * 16 * 4 * 16 / 1e6  # of the tiny Llama
LONG = {"max_new_tokens": 140, "prompt_lookup_num_tokens": 0}  # several of these start together, and outgrow the cache
SEARCHES = [
    {},
    {},
    {"num_beams": 3, "num_return_sequences": 3},
    {"temperature": 1, "seed": 0, "num_return_sequences": 2},
]


@pytest.fixture(scope="module")
def tiny_t5(tmp_path_factory):
    save_t5(folder := tmp_path_factory.mktemp("t5"), **V1_1)
    return folder


@pytest.fixture
def set_back(monkeypatch):
    requests, original = [], Scheduler.set_back

    def recording(self, request):
        assert request is self.running[-1]
        requests.append(request)
        original(self, request)

    monkeypatch.setattr(Scheduler, "set_back", recording)
    return requests


def bytes_held(decoder):
    if hasattr(decoder, "lanes"):
        return decoder.used
    buffers = filter(None, [decoder._cache, getattr(decoder, "_cross", None), *getattr(decoder, "_states", ())])
    return sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in buffers)


def watch(monkeypatch, model):
    """What the cache holds after each step."""
    decoder, sizes = model.engine._decoder, []
    step = decoder.step
    monkeypatch.setattr(decoder, "step", lambda feeds: (step(feeds), sizes.append(bytes_held(decoder)))[0])
    return sizes


def submit(model, prompt, context=None, **options):
    request = Request(prompt, GenerationOptions(**options), model.max_positions, context=context)
    model.engine.submit(request)
    return request


def finish(model, *requests):
    model.engine.wait(lambda: all(request.done for request in requests))
    return [[hypothesis.tokens for hypothesis in request.result()] for request in requests]


def take_steps(engine, count):
    countdown = iter(range(count))
    engine.wait(lambda: next(countdown, None) is None or not (engine.active or engine._scheduler.waiting))


@pytest.mark.parametrize(("seed", "model_type"), [*enumerate([*["llama", "t5"] * 2, "gemma3_text", *HYBRIDS])])
def test_any_traffic_in_a_small_cache_gets_its_lone_answers(
    tmp_path, tiny_t5, model_type, kernels, seed, set_back, monkeypatch
):
    if not (with_source := model_type == "t5"):
        save_causal(tmp_path, model_type)
    task, folder = (TEXT2TEXT, tiny_t5) if with_source else ("text-generation", tmp_path)
    alone = load_task(task, folder, kernels=kernels).model
    largest = Claim(None, [0] * 55 if with_source else None, 3, [0], 145, 1)
    megabytes = alone.engine._decoder.needed([largest]) / 1e6
    model = load_task(task, folder, kernels=kernels, attention_cache_mb=megabytes).model
    random, sizes, asked = np.random.default_rng(seed), watch(monkeypatch, model), {}
    asked |= {
        submit(model, *first, **LONG): (first, LONG) for first in [([0], [9] * 9) if with_source else ([9], None)] * 6
    }
    for _ in range(24):
        tokens = random_tokens(int(random.choice([0, 0, 35])), 0) + random_tokens(
            random.integers(1, 20), random.integers(99)
        )
        tokens = [token % 256 for token in tokens]
        arguments = ([0], tokens) if with_source else (tokens, None)
        options = {"max_new_tokens": int(random.choice([3, 40, 90, 90])), **SEARCHES[random.integers(4)]}
        asked[submit(model, *arguments, **options)] = arguments, options
        take_steps(model.engine, random.integers(8))
        if random.random() < 0.2:
            model.engine.cancel(list(asked)[random.integers(len(asked))])
    kept = [request for request in asked if not request.cancelled]
    answers = finish(model, *kept)

    assert answers == [finish(alone, submit(alone, *asked[each][0], **asked[each][1]))[0] for each in kept]
    assert set_back
    assert model._budget * 0.8 < max(sizes) <= model._budget
    if kernels == "native":  # no block has leaked
        decoder, prefixes = model.engine._decoder, model.engine._prefixes
        while decoder._drop_idle_source() or (prefixes and prefixes.evict()):
            pass
        assert not any(any(lane.pool.holders) for lane in decoder.lanes)


def test_only_a_request_that_could_never_fit_is_refused(tiny_llama, kernels):
    pipe = load(tiny_llama, kernels=kernels, attention_cache_mb=BLOCK_MB * 4.01, eos_token_id=[])
    model = pipe.model
    too_long, outgrows = submit(model, random_tokens(65)), submit(model, random_tokens(9), max_new_tokens=57)
    just_fits = [submit(model, random_tokens(count), max_new_tokens=65 - count) for count in (64, 9)]
    assert [len(tokens) for [tokens] in finish(model, *just_fits)] == [1, 56]
    for request in (too_long, outgrows):
        with pytest.raises(InputError, match=r"At 65 tokens.*Raise attention_cache_mb"):
            finish(model, request)
    assert pipe("Hi", max_new_tokens=3)["finish_reason"] == "length"


def test_samples_that_have_ended_take_no_room(tiny_llama, kernels):
    model = load(tiny_llama, kernels=kernels, attention_cache_mb=BLOCK_MB * 8).model
    request = submit(model, [9], temperature=1, seed=0, num_return_sequences=4, max_new_tokens=100, eos_token_id=[2])
    ends = iter([2, 2, 2])

    def end_three(tokens, scores):
        scores[2] = 1e4 if len(tokens) == 5 and next(ends, None) else -np.inf

    request.search.rules.append(end_three)
    assert sorted(map(len, finish(model, request)[0])) == [4, 4, 4, 100]


def test_one_long_request_among_many_short_ones_fails_none(tmp_path, kernels, monkeypatch):
    shape = {"num_hidden_layers": 28, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    save_causal(tmp_path, hidden_size=8, intermediate_size=8, max_position_embeddings=2048, **shape)
    model = load(tmp_path, kernels=kernels, attention_cache_mb=1000, prefix_cache_mb=0, threads=2).model
    sizes = watch(monkeypatch, model)
    lengths = [5] * 16 + [1100] + [5] * 16
    requests = [submit(model, random_tokens(n, seed), max_new_tokens=4) for seed, n in enumerate(lengths)]
    assert [len(tokens) for [tokens] in finish(model, *requests)] == [4] * 33
    token_bytes = 28 * 2 * 8 * 128 * 4
    assert max(sizes) <= (token_bytes * (1104 + 32 * 16) if kernels == "native" else 1e9)


@native
def test_no_source_is_padded_to_anothers_length(tiny_t5, monkeypatch):
    model = load_task(TEXT2TEXT, tiny_t5).model
    sizes, encoder, places = watch(monkeypatch, model), model.sessions["encoder"], []
    run = encoder.run
    monkeypatch.setattr(
        encoder, "run", lambda feeds, names: places.append(feeds["input_ids"].size) or run(feeds, names)
    )
    finish(
        model, *(submit(model, [0], source, max_new_tokens=3, num_beams=2) for source in random_rows(*[9] * 15, 2000))
    )
    assert sum(places) == 15 * 9 + 2000
    assert max(sizes) == (15 + 125 + 16 * 2) * model.engine._decoder.lanes[0].pool.block_bytes


@native
def test_beams_and_like_prompts_share_their_blocks(tiny_llama, monkeypatch):
    model, start = load(tiny_llama, attention_cache_mb=BLOCK_MB * 24.01).model, random_tokens(160)
    sizes = watch(monkeypatch, model)
    finish(model, submit(model, start, max_new_tokens=8, num_beams=4))
    assert max(sizes) == round(BLOCK_MB * 1e6) * (10 + 4)
    sizes.clear()
    requests = [submit(model, [*start, token], max_new_tokens=12) for token in range(7, 15)]
    take_steps(model.engine, 3)
    assert model.engine.active == 8  # apart, there would be room for two
    finish(model, *requests)
    assert max(sizes) == round(BLOCK_MB * 1e6) * (10 + 8)


@native
def test_a_prompt_that_is_scored_counts_on_no_shared_blocks(tiny_llama):
    model, prompt = load(tiny_llama, attention_cache_mb=BLOCK_MB * 13.01).model, random_tokens(160)
    first = submit(model, prompt, max_new_tokens=12)
    take_steps(model.engine, 2)
    plain, scored = finish(model, first, submit(model, prompt, max_new_tokens=12, prompt_logprobs=0))
    assert scored == plain


@native
def test_a_windowed_layer_holds_no_more_at_ten_times_its_window_than_at_twice(tmp_path, monkeypatch):
    save_causal(tmp_path, "mistral", sliding_window=64, max_position_embeddings=1024)
    model = load(tmp_path, prefix_cache_mb=0).model
    sizes = watch(monkeypatch, model)
    finish(model, submit(model, [9], max_new_tokens=640, prompt_lookup_num_tokens=0, eos_token_id=[]))
    assert max(sizes[:128]) == max(sizes) == round(BLOCK_MB * 1e6) * 6


@native
@pytest.mark.parametrize(("prompt", "form"), [(CORPUS[0] * 3, {}), ("Hi", {"regex": "[ab]{60}(XQZJ){9}[ab]{9}"})])
def test_a_windowed_request_is_read_in_chunks_that_fit(tmp_path, prompt, form, monkeypatch):
    """The grammar's forced run sets the request back, with far more to read again than its window holds."""
    save_causal(tmp_path, "mistral")
    pipe, options = load(tmp_path, attention_cache_mb=BLOCK_MB * 3.01), {"max_new_tokens": 120, **form}
    sizes = watch(monkeypatch, pipe.model)
    assert pipe(prompt, **options) == load(tmp_path)(prompt, **options)
    assert max(sizes) <= pipe.model._budget


def test_drafts_give_way_to_the_budget(tiny_llama, kernels):
    options = {"kernels": kernels, "max_new_tokens": 40, "eos_token_id": []}
    expected = load(tiny_llama, **options)(CORPUS[:2])
    draft = {"precision": "int8", "attention_cache_mb": BLOCK_MB * 2}
    pipe = load(tiny_llama, attention_cache_mb=BLOCK_MB * 6.01, draft_model=draft, **options)
    assert [pipe(text) for text in CORPUS[:2]] == expected


@pytest.mark.parametrize(("task", "options"), [(FEATURES, {}), (TEXT2TEXT, {"backend": "torch"})])
def test_the_budget_is_refused_where_it_would_be_ignored(tiny_t5, task, options):
    with pytest.raises(ConfigError, match="attention_cache_mb"):
        build_pipeline(task, tiny_t5, attention_cache_mb=10, **options)


def test_a_pool_keeps_its_blocks_as_it_grows_and_as_it_gives_memory_back(monkeypatch):
    monkeypatch.setattr(block_pool, "FIRST_BYTES", 30_000)
    monkeypatch.setattr(block_pool, "KEPT_BYTES", 20_000)
    pool = BlockPool(10_000, 255_000)
    for block in range(25):
        assert pool.take() == block
        pool.array[block] = block + 1
    for block in range(0, 25, 2):
        pool.drop(block)
    pool.give_back()
    assert [bool((row == block + 1).all()) for block, row in enumerate(pool.array)] == [
        n % 2 == 1 or n < 4 for n in range(25)
    ]
    assert (pool.used, pool.take()) == (12, 0)
