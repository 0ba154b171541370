"""Any order of submits, steps and cancels, in a cache too small for them: lone answers, and no leaks."""

import functools
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from modelyard.errors import InputError
from modelyard.generation.decoder import Claim
from modelyard.generation.draft_model import DraftModel
from modelyard.generation.scheduler import Scheduler
from modelyard.pipelines.constraints import ConstrainedOptions
from modelyard.pipelines.generating import Prompt
from tests.checkpoints import save_causal
from tests.generation.helpers import EOS, load, random_tokens
from tests.generation.test_attention_cache import bytes_held, take_steps

SEARCHES = {
    "greedy": {"prompt_lookup_num_tokens": 0},
    "drafts": {},
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "samples": {"temperature": 1, "seed": 0, "num_return_sequences": 2},
    "scores": {"prompt_logprobs": 0, "logprobs": 1},
}
FORMS = {
    "free": {},
    "choices": {"choices": ["the quick brown fox", "the lazy dog", "seven small yellow boats"]},
    "regex": {"regex": "([ab]{3}XQZJXQZJXQZJXQZJXQZJ){4}"},  # it forces runs that are longer than a block
    "schema": {"schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 9}},
}
ORDERS = st.tuples(
    st.sampled_from([(0, 1), (0, 16), (0, 47), (32, 1), (32, 9), (64, 17)]),  # shared tokens, and its own
    st.sampled_from([90, 2, 20, 170]),
    st.sampled_from(list(SEARCHES)),
    st.sampled_from(["free", *FORMS]),
)


def submit(pipe, order):
    (shared, own), new_tokens, search, form = order
    options = ConstrainedOptions(max_new_tokens=new_tokens, eos_token_id=EOS, **SEARCHES[search], **FORMS[form])
    request = pipe._request(Prompt(random_tokens(shared) + random_tokens(own, own), False), options)
    pipe.model.engine.submit(request)
    return request


def answer(request):
    try:
        found = request.result()
    except InputError:
        return "too large", []
    scores = [each.score for each in found] + [each.logprob for each in request.prompt_scored]
    return [(list(each.tokens), each.finish_reason) for each in found], scores


class Traffic(RuleBasedStateMachine):
    def __init__(self, pipe, lone_answer, seen):
        super().__init__()
        pipe.model.engine = self.engine = pipe.model.new_engine()
        self.pipe, self.lone_answer, self.seen = pipe, lone_answer, seen
        self.decoder, self.open = self.engine._decoder, {}

    @initialize(orders=st.lists(ORDERS, max_size=3))
    def start_with_more_than_will_fit(self, orders):
        self.arrive([*orders, *[((0, 1), 170, "greedy", "free")] * 2, ((0, 16), 90, "samples", "free")])
        self.step(3)

    @rule(orders=st.lists(ORDERS, min_size=1, max_size=4))
    def arrive(self, orders):
        self.open |= {submit(self.pipe, order): order for order in orders}

    @precondition(lambda self: self.open)
    @rule(count=st.sampled_from([1, 3, 25]))
    def step(self, count):
        for _ in range(count):
            take_steps(self.engine, 1)
            self.every_block_has_its_holders()

    @precondition(lambda self: self.open)
    @rule(place=st.integers(0, 7))
    def cancel(self, place):
        del self.open[request := list(self.open)[place % len(self.open)]]
        self.seen["cancelled while running" if request.slots else "cancelled while waiting"] += 1
        self.engine.cancel(request)

    @invariant()
    def answers_are_the_lone_ones(self):
        for request in [request for request in self.open if request.done]:
            (texts, scores), order = answer(request), self.open.pop(request)
            assert texts == self.lone_answer(order)[0]
            exact = self.pipe.model.kernels == "native"
            assert scores == pytest.approx(self.lone_answer(order)[1], rel=0, abs=0 if exact else 1e-3)
            self.seen.update([texts] if texts == "too large" else order[2:])

    @invariant()
    def every_block_has_its_holders(self):
        slots = [slot for request in self.engine._scheduler.running for slot in request.slots]
        assert bytes_held(self.decoder) <= self.decoder.budget
        if self.pipe.model.kernels == "portable":
            assert Counter(filter(None, self.decoder._rows)) == Counter(slots)
            return
        kept = [block.state for block in self.engine._prefixes._blocks.values()] if self.engine._prefixes else []
        for place, lane in enumerate(self.decoder.lanes):
            holders = Counter(part.blocks[place] for part in kept)
            holders.update(block for slot in slots for block in slot.tracks[place].blocks[slot.tracks[place].first :])
            assert +Counter(dict(enumerate(lane.pool.holders))) == holders
            assert lane.pool.used == len(holders)

    def teardown(self):
        for _ in range(170 * (len(self.open) + 1)):  # so that a request that waits for ever fails the test
            if self.open:
                self.step(1)
                self.answers_are_the_lone_ones()
        assert not self.open
        assert not self.engine.active


@pytest.mark.parametrize(
    ("model_type", "kernels", "draft"),
    [
        *((model_type, "native", None) for model_type in ("llama", "mistral", "gemma3_text", "qwen3_5_text")),
        *((model_type, "portable", None) for model_type in ("llama", "lfm2")),
        ("llama", "native", {"precision": "int4"}),
    ],
    indirect=["kernels"],
)
def test_the_engine(tmp_path, model_type, kernels, draft, monkeypatch):
    save_causal(tmp_path, model_type)
    with load(tmp_path, kernels=kernels) as roomy:
        budget = roomy.model.engine._decoder.needed([Claim(None, None, 3, [0], 100, 1)])
    pipe, alone = (
        load(tmp_path, kernels=kernels, attention_cache_mb=budget / 1e6 + 1e-4, **more)
        for more in ({"draft_model": draft} if draft else {}, {"prefix_cache_mb": 0})
    )
    seen, set_back, record = Counter(), Scheduler.set_back, DraftModel.record

    def counting(scheduler, request):
        seen["set back"] += len(scheduler.running) > 1
        set_back(scheduler, request)

    @functools.cache
    def lone_answer(order):
        request = submit(alone, order)
        alone.model.engine.wait(lambda: request.done)
        return answer(request)

    monkeypatch.setattr(Scheduler, "set_back", counting)
    monkeypatch.setattr(DraftModel, "record", lambda *arguments: seen.update(["drafted"]) or record(*arguments))
    seeded = settings(
        max_examples=12,
        stateful_step_count=12,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Traffic(pipe, lone_answer, seen), settings=seeded)
    assert set(+seen) >= {"cancelled while running", "cancelled while waiting", *SEARCHES, *FORMS}
    assert bool(seen["drafted"]) == bool(draft)
    assert seen["set back"] or model_type == "mistral"  # within a window, a request never outgrows its first room
