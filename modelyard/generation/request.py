"""One prompt on its way through the engine."""

import time
from collections.abc import Generator, Sequence
from typing import Any

from modelyard.generation.beams import BeamSearch
from modelyard.generation.decoder import STEP_TOKENS, Claim, Logits, Slot
from modelyard.generation.drafts import Drafter
from modelyard.generation.logprobs import Scored, alternatives
from modelyard.generation.options import GenerationOptions
from modelyard.generation.sampling import Sampling
from modelyard.generation.search import Hypothesis, Search, StopCheck, log_softmax


class Request:
    """A prompt and how to continue it. `positions` is the longest sequence that the model takes."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: GenerationOptions,
        positions: int,
        *,
        stops: StopCheck | None = None,
        context: Any = None,
    ) -> None:
        room = options.new_tokens_after(len(prompt))
        method = BeamSearch if options.num_beams > 1 else Sampling
        self.search: Search = method(prompt, options, min(len(prompt) + room, positions), stops)
        self.prompt = prompt
        self.context = context
        self.created = time.perf_counter()

        self.slots: list[Slot] = []  # one for each live sequence, while it runs
        self.fed = 0  # how many tokens of each the model has seen
        self.longest_chunk = STEP_TOKENS  # that it feeds in one step
        self.started_at = 0  # its length when it last got its slots
        self.prompt_scored: list[Scored] = []  # from its second token on, with `prompt_logprobs`
        self.drafter = Drafter()
        self.cancelled = False
        self.error: Exception | None = None
        self.done = len(prompt) >= positions
        if self.done:
            self.search.finished.append(Hypothesis([], "length", 0.0))

    @property
    def length(self) -> int:
        """Of each live sequence, with its prompt."""
        return len(self.search.live[0])

    @property
    def unforked(self) -> bool:
        """Whether several sequences were set back. Their prompt is then read once, and they part after it."""
        return len(self.search.live) > max(1, len(self.slots))

    @property
    def scores_prompt(self) -> bool:
        """Whether it still needs the logits after tokens within its prompt."""
        return self.search.options.prompt_logprobs is not None and len(self.prompt_scored) < len(self.prompt) - 1

    def score_prompt(self, logits: Logits) -> None:
        """`logits` follow the tokens from `fed` on."""
        options, scored = self.search.options, []
        for token, row in zip(self.prompt[self.fed + 1 : self.fed + 1 + len(logits)], log_softmax(logits), strict=True):
            top = alternatives(row, options.prompt_logprobs or 0, options.logprob_token_ids)
            scored.append(Scored(token, float(row[token]), top))
        self.prompt_scored[self.fed :] = scored

    @property
    def tokens(self) -> Sequence[int]:
        """What its first slot must hold before anything else can happen."""
        return self.prompt if self.unforked else self.search.live[0]

    @property
    def pending(self) -> int:
        """How many tokens each slot has yet to see."""
        return len(self.tokens) - self.fed

    def claim(self, more: int = 0) -> Claim:
        """Its part of the cache, when it has `more` tokens than now."""
        search, slot = self.search, self.slots[0] if self.slots else None
        length = min(self.length + more, search.max_length - 1)  # the last token is never fed
        pending = length - self.fed - max(0, min(length, self.length) - self.fed - self.longest_chunk)
        return Claim(slot, self.context, search.widest, self.prompt, length, pending, not self.scores_prompt)

    def draft_room(self, limit: int) -> int:
        """How long a draft may be. It needs a single sequence, and leaves room for a token that the model adds."""
        search = self.search
        return max(0, min(limit, search.max_length - self.length - 1)) if search.width == 1 else 0

    def tokens_after(self, count: int) -> list[int]:
        """What has been generated beyond the first `count` tokens, while a single sequence is under way."""
        live = self.search.live
        return live[0][len(self.prompt) + count :] if live else []

    def __await__(self) -> Generator["Request", None, list[Hypothesis]]:
        """In a pipeline's `Job`, `await request` hands it to the engine, and gives its `result`."""
        yield self
        return self.result()

    def result(self) -> list[Hypothesis]:
        """The finished sequences, best first."""
        if self.error is not None:
            raise self.error
        return self.search.finished[: self.search.options.num_return_sequences]
