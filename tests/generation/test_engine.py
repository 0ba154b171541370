"""The engine on real graphs: whatever shares its batch, a request gets the tokens that it gets alone."""

import random

import numpy as np
import pytest

from modelyard.errors import ConfigError
from modelyard.generation import Engine, GenerationOptions, Request
from modelyard.generation.options import MAX_SEQUENCES
from modelyard.generation.scheduler import STEP_PLACES, STEP_TOKENS
from modelyard.runtime.buffers import Buffer
from tests.checkpoints import save_causal
from tests.generation.helpers import ScriptedDecoder, load, random_tokens, reference_logits
from tests.gpus import pretend_driver

POSITIONS = 768


@pytest.fixture(scope="module", params=["gpt2", "llama", "mistral"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    limit = "n_positions" if request.param == "gpt2" else "max_position_embeddings"
    return folder, save_causal(folder, request.param, **{limit: POSITIONS})


@pytest.fixture
def engine(checkpoint):
    return load(checkpoint[0]).model.engine


def submit(engine, prompt_length, new_tokens, **options):
    prompt = random_tokens(prompt_length, seed=prompt_length + new_tokens)
    request = Request(prompt, GenerationOptions(max_new_tokens=new_tokens, **options), POSITIONS)
    engine.submit(request)
    return request


def finish(engine, *requests):
    engine.wait(lambda: all(request.done for request in requests))


def run_until(engine, request, count):
    engine.wait(lambda: request.done or len(request.tokens_after(0)) >= count)


def assert_greedy(reference, *requests):
    """Each token is the one that transformers, with no cache and no neighbours, ranks first."""
    for request in requests:
        tokens = request.result()[0].tokens
        assert len(tokens) == min(request.search.options.max_new_tokens, POSITIONS - len(request.prompt))
        logits = reference_logits(reference, request.prompt + tokens)[len(request.prompt) - 1 : -1]
        assert (logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]).max() < 1e-3


@pytest.fixture(params=["host", "device"])
def _either_buffer(request, monkeypatch):
    if request.param == "device":
        pretend_driver(monkeypatch)
        monkeypatch.setattr("modelyard.models.backends.onnx.graph_decoder.allocate", Buffer)


@pytest.mark.usefixtures("_either_buffer")
def test_the_cache_grows_in_rows_and_capacity_and_closes_its_holes(checkpoint, engine):
    requests = [submit(engine, 110, 160)]
    for step, (prompt_length, new_tokens) in enumerate([(3, 12), (40, 4), (9, 50), (1, 30), (130, 9), (5, 40)], 1):
        run_until(engine, requests[0], 2 * step)
        requests.append(submit(engine, prompt_length, new_tokens))
    finish(engine, *requests)
    assert_greedy(checkpoint[1], *requests)
    assert engine.active == 0


def test_a_long_prompt_is_fed_in_chunks_while_a_stream_goes_on(checkpoint, engine):
    stream = submit(engine, 4, 20)
    run_until(engine, stream, 2)
    long = submit(engine, 700, 5)
    run_until(engine, stream, 3)
    assert 0 < long.fed < len(long.prompt)
    finish(engine, stream, long)
    assert_greedy(checkpoint[1], stream, long)


def test_a_row_near_the_position_limit_runs_beside_a_long_chunk(checkpoint, engine):
    nearly_full = submit(engine, POSITIONS - 4, 20)
    run_until(engine, nearly_full, 1)
    long = submit(engine, 600, 3)
    finish(engine, nearly_full, long)
    assert_greedy(checkpoint[1], nearly_full, long)
    assert nearly_full.result()[0].finish_reason == "length"


def test_requests_beyond_the_slots_wait_their_turn(checkpoint, engine):
    requests = [submit(engine, 1 + n % 7, 3 + n % 5) for n in range(MAX_SEQUENCES + 10)]
    busiest = []
    engine.wait(lambda: busiest.append(engine.active) or all(request.done for request in requests))
    assert max(busiest) == MAX_SEQUENCES
    assert_greedy(checkpoint[1], *requests[::6])


METHODS = [{}, {"temperature": 1.0, "seed": 1}, {"num_beams": 3}, {"top_k": 9, "seed": 2, "num_return_sequences": 3}]


@pytest.mark.usefixtures("_either_buffer")
@pytest.mark.parametrize("seed", range(2))
def test_random_arrivals_and_cancellations_change_nobodys_tokens(engine, seed):
    draw = random.Random(seed)
    kept = []
    for _ in range(14):
        plan = draw.choice([1, 5, 30, 126, 600]), draw.randint(1, 14)
        options = {"eos_token_id": tuple(range(7, 22)), **draw.choice(METHODS)}
        kept.append((submit(engine, *plan, **options), plan, options))
        run_until(engine, draw.choice(kept)[0], draw.randint(0, 3))
        if draw.random() < 0.3:
            engine.cancel(kept.pop(draw.randrange(len(kept)))[0])
    finish(engine, *(request for request, _, _ in kept))
    assert engine.active == 0

    for request, plan, options in kept:
        alone = submit(engine, *plan, **options)
        finish(engine, alone)
        assert [each[:2] for each in request.result()] == [each[:2] for each in alone.result()]


def test_a_step_stays_within_its_budgets():
    class Watched(ScriptedDecoder):
        def step(self, feeds):
            sizes.append([len(feed.tokens) for feed in feeds])
            return super().step(feeds)

    sizes = []
    engine = Engine(Watched([9]))
    requests = [submit(engine, length, 30) for length in [2] * 40 + [700] * 5]
    finish(engine, *requests)
    assert all(request.result()[0].tokens == [9] * 30 for request in requests)
    assert max(sum(step) - len(step) for step in sizes) <= STEP_TOKENS
    assert max(max(step) * len(step) for step in sizes) <= STEP_PLACES


def test_a_request_cancelled_while_it_waits_never_runs_and_holds_nobody_up():
    engine = Engine(ScriptedDecoder([9]))
    running = submit(engine, 2, 50)
    run_until(engine, running, 1)
    wide, behind = submit(engine, 2, 5, num_beams=MAX_SEQUENCES), submit(engine, 2, 5)
    engine.cancel(wide)
    finish(engine, behind)
    assert wide.fed == 0
    assert not running.done


def test_a_request_whose_rules_fail_leaves_the_others_running():
    engine = Engine(ScriptedDecoder([9], vocabulary_size=10))
    impossible, other = submit(engine, 2, 5, suppress_tokens=tuple(range(10))), submit(engine, 2, 5)
    finish(engine, impossible, other)
    with pytest.raises(ConfigError, match="forbid every token"):
        impossible.result()
    assert other.result()[0].tokens == [9] * 5
