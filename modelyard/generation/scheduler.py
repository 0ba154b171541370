"""Decides which requests run, and how many tokens each one feeds in a step. It holds no tensors."""

from collections import deque

from modelyard.generation.options import MAX_SEQUENCES
from modelyard.generation.request import Request

# Prompts are fed in chunks, which bounds both a step's memory and the wait that it causes for streams under way.
STEP_TOKENS = 512
STEP_PLACES = 2048  # rows times the longest chunk: what attention's padded layout takes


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

    def plan(self) -> list[tuple[Request, int]]:
        """Each running request, with the number of tokens that its sequences feed: at least one."""
        longest = STEP_PLACES // sum(len(request.slots) for request in self.running)
        budget = STEP_TOKENS
        plan = []
        for request in self.running:
            count = max(1, min(request.pending, longest, budget))
            budget -= count
            plan.append((request, count))
        return plan
