"""Decides which requests run, and how many tokens each one feeds in a step. It holds no tensors."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from modelyard.errors import InputError
from modelyard.generation.decoder import DRAFT_TOKENS, STEP_TOKENS, Feed, Room
from modelyard.generation.draft_model import DraftModel
from modelyard.generation.drafts import Drafter
from modelyard.generation.options import MAX_SEQUENCES
from modelyard.generation.request import Request

STEP_TOKENS_BESIDE_STREAMS = 128  # so that a long prompt does not hold up the sequences that are under way
STEP_PLACES = 2048  # rows times the longest chunk: what a portable graph's padded attention takes
SCORED_TOKENS = 64  # of a prompt in one step, if each needs logits for the whole vocabulary
HEADROOM = 16  # tokens that all must be able to grow by when one more starts, or it would soon be set back

# A step of a few tokens spends its time on reading the weights, so drafts ride almost free. A fuller one has no room.
FULL_BATCH = 8
_SURE_DRAFT = 2  # tokens: a draft this long from the context comes before the draft model's


class Share(NamedTuple):
    """A request's part in a step."""

    request: Request
    tokens: int  # that each of its sequences feeds: at least one
    draft: list[int]  # fed after them
    drafter: Drafter | DraftModel

    def feeds(self) -> list[Feed]:
        request, count, draft, _ = self
        wanted = (count if request.scores_prompt else count == request.pending and not request.unforked) + len(draft)
        return [
            Feed(slot, tokens[request.fed : request.fed + count] + draft, wanted)
            for slot, tokens in zip(request.slots, request.search.live, strict=not request.unforked)
        ]


class Scheduler:
    def __init__(self, drafts: DraftModel | None = None, room: Room | None = None) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.drafts = drafts
        self.room = room
        self.turning_point = room.turning_point if room else math.inf
        self._rewinds = not room or room.longest_rewind > 0

    def admit(self) -> list[Request]:
        """Start waiting requests, in order of arrival, while there are slots, tokens and memory for them."""
        admitted = []
        slots = sum(request.search.width for request in self.running)
        tokens = sum(request.pending for request in self.running)
        while self.waiting and tokens < STEP_TOKENS:
            request = self.waiting[0]
            if not (request.cancelled or request.done or self._refuses(request)):
                slots += request.search.width
                if slots > MAX_SEQUENCES or (self.running and not self._fit([*self.running, request], HEADROOM)):
                    break
                request.started_at = request.length
                admitted.append(request)
                self.running.append(request)
                tokens += request.pending
            self.waiting.popleft()
        return admitted

    def must_start_again(self) -> Request | None:
        """A request that has passed the turning point. Else the newest, if those that run have outgrown the cache."""
        for request in self.running:
            if request.started_at <= self.turning_point < request.length:
                return request
        return None if not self.running or self._fit(self.running) else self.running[-1]

    def set_back(self, request: Request) -> None:
        """It keeps its tokens and its place in the order, and reads them again when it next starts."""
        request.slots, request.fed = [], 0
        self.waiting.appendleft(request)
        self.running.remove(request)

    def plan(self) -> list[Share]:
        longest = STEP_PLACES // sum(len(request.slots) for request in self.running)
        streaming = any(request.fed >= len(request.prompt) for request in self.running)
        budget, used, counts = STEP_TOKENS_BESIDE_STREAMS if streaming else STEP_TOKENS, 0, []
        for request in self.running:
            most = min(longest, SCORED_TOKENS) if request.scores_prompt else longest
            counts.append(max(1, min(request.pending, request.longest_chunk, most, budget - used)))
            used += counts[-1] * len(request.slots)

        drafting = self._rewinds and used < FULL_BATCH and self._fit(self.running, DRAFT_TOKENS)
        spare = DRAFT_TOKENS - used if drafting else 0
        plan = []
        for request, count in zip(self.running, counts, strict=True):
            plan.append(self._share(request, count, request.draft_room(spare) if count == request.pending else 0))
            spare -= len(plan[-1].draft)
        return plan

    def _fit(self, requests: Sequence[Request], more: int = 0) -> bool:
        return not self.room or self.room.needed([request.claim(more) for request in requests]) <= self.room.budget

    def _refuses(self, request: Request) -> bool:
        """End a request that the cache could not hold even alone.

        A windowed layer holds a whole chunk beside its window. So a request that was set back, and has more to read
        than it ever had, may fit only in shorter chunks.
        """
        while request.longest_chunk > 1 and not self._fit([request]):
            request.longest_chunk //= 2
        if self.room and (needed := self.room.needed([claim := request.claim()])) > self.room.budget:
            wanted, given = math.ceil(needed / 1e4) / 100, self.room.budget // 10**4 / 100
            request.error = InputError(
                f"At {claim.length:,} tokens, this request needs {wanted:,} MB, and the attention cache has {given:,}. "
                "Raise attention_cache_mb, or ask for fewer tokens or sequences."
            )
            request.error.__cause__ = MemoryError()  # for `blame_for`: the budget follows the machine's free memory
            request.done = True
        return request.done

    def _share(self, request: Request, count: int, room: int) -> Share:
        if request.length <= self.turning_point < request.length + room:
            room = 0
        limit = min(room, request.search.options.prompt_lookup_num_tokens)
        draft = request.drafter.propose(request.search.live[0], limit) if limit else []
        alone = len(self.running) == 1 and request.fed >= len(request.prompt)  # the first token waits for no draft
        if self.drafts and room and alone and len(draft) < _SURE_DRAFT and (own := self.drafts.propose(request, room)):
            return Share(request, count, own, self.drafts)
        return Share(request, count, draft, request.drafter)
