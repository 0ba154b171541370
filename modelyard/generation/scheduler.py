"""Decides which requests run, and how many tokens each one feeds in a step. It holds no tensors."""

from collections import deque
from typing import NamedTuple

from modelyard.generation.options import MAX_SEQUENCES
from modelyard.generation.request import Request

# Prompts are fed in chunks, which bounds both a step's memory and the wait that it causes for streams under way.
STEP_TOKENS = 512
STEP_PLACES = 2048  # rows times the longest chunk: what attention's padded layout takes
DRAFT_TOKENS = 8  # up to this many tokens, a step's time goes on reading the weights, so drafts ride almost free


class Share(NamedTuple):
    """A request's part in a step."""

    request: Request
    tokens: int  # that each of its sequences feeds: at least one
    draft: list[int]  # fed after them


class Scheduler:
    def __init__(self) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def admit(self) -> list[Request]:
        """Start waiting requests, in order of arrival, while this step has slots and tokens for them."""
        admitted = []
        slots = sum(request.search.width for request in self.running)
        tokens = sum(request.pending for request in self.running)
        while self.waiting and tokens < STEP_TOKENS:
            request = self.waiting[0]
            if not request.cancelled:
                slots += request.search.width
                if slots > MAX_SEQUENCES:
                    break
                admitted.append(request)
                self.running.append(request)
                tokens += request.pending
            self.waiting.popleft()
        return admitted

    def plan(self) -> list[Share]:
        longest = STEP_PLACES // sum(len(request.slots) for request in self.running)
        budget = STEP_TOKENS
        counts = []
        for request in self.running:
            counts.append(max(1, min(request.pending, longest, budget)))
            budget -= counts[-1] * len(request.slots)

        spare = DRAFT_TOKENS - (STEP_TOKENS - budget)
        plan = []
        for request, count in zip(self.running, counts, strict=True):
            plan.append(Share(request, count, request.draft(spare) if count == request.pending else []))
            spare -= len(plan[-1].draft)
        return plan
