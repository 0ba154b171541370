"""Has a cheaper model guess a sequence's next tokens, for as long as its guesses repay their cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelyard.generation.decoder import STEP_TOKENS, Claim, Decoder, Feed, Logits, Room, Slot
from modelyard.generation.request import Request

_LONGEST = 7
_CHECKING = 0.1  # what one more token adds to a step of the main model, as a share of that step
_MEMORY = 0.9  # how much of the record of hits and misses outlasts a draft
_FIRST_REST, _LONGEST_REST = 16, 1024  # steps without a draft, before the next trial of one token


class DraftModel:
    """It follows one sequence at a time. `cost` is its step's share of one of the main model's.

    Choices rest on counts and never on a clock, so the same calls always take the same steps.
    """

    def __init__(
        self, decoder: Decoder, cost: float, positions: int, vocabulary_size: int, room: Room | None = None
    ) -> None:
        self._room = room
        self._decoder, self._positions, self._vocabulary_size = decoder, positions, vocabulary_size
        self._cost = cost + _CHECKING  # of a guess
        self._hits, self._misses = 3.0, 1.0
        self._resting, self._next_rest = 0, _FIRST_REST
        self.reset()

    def reset(self) -> None:
        self._decoder.reset()
        self._slot: Slot = None
        self._context: Any = None
        self._seen: list[int] = []
        self._longest = 0  # that `_seen` has been

    def propose(self, request: Request, limit: int) -> list[int]:
        if self._resting:
            self._resting -= 1
            return []
        tokens = list(request.search.live[0])
        start, count = len(tokens), min(limit, self._best_length() or 1, self._positions - len(tokens))
        if count < 1 or max([*tokens, *(request.context or ())]) >= self._vocabulary_size:
            return []
        if (
            self._room
            and self._room.needed([Claim(None, request.context, 1, (), start + count, 1)]) > self._room.budget
        ):
            return []
        self._go_back(tokens, request.context)
        while len(tokens) < start + count:
            if (guess := request.search.guess(tokens, self._logits_after(tokens))) is None:
                break
            tokens.append(guess)
            if guess in request.search.options.eos_token_id:
                break
        return tokens[start:]

    def record(self, accepted: int, proposed: int) -> None:
        self._hits = self._hits * _MEMORY + accepted
        self._misses = self._misses * _MEMORY + (accepted < proposed)
        if self._best_length():
            self._next_rest = _FIRST_REST
        else:
            self._resting, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)

    def _best_length(self) -> int:
        """The draft that gives the most tokens for its cost, if guesses go on hitting as they have. It may be none."""
        chance, lengths = self._hits / (self._hits + self._misses), np.arange(_LONGEST + 1)
        return int(((chance**lengths).cumsum() / (1 + lengths * self._cost)).argmax())

    def _go_back(self, tokens: Sequence[int], context: Any) -> None:
        """Keep the part of its past that `tokens` share."""
        length = min(len(self._seen), len(tokens) - 1)
        shared = int(np.append(np.equal(self._seen[:length], tokens[:length]), False).argmin())
        self._longest = max(self._longest, len(self._seen))
        forgotten = self._room and self._longest - shared > self._room.longest_rewind
        if self._slot is None or context is not self._context or forgotten:
            self.reset()
            [self._slot], self._context, shared = self._decoder.open([context]), context, 0
        self._decoder.rewind(self._slot, len(self._seen) - shared)
        del self._seen[shared:]

    def _logits_after(self, tokens: Sequence[int]) -> Logits:
        while True:
            chunk = tokens[len(self._seen) : len(self._seen) + STEP_TOKENS]
            self._seen += chunk
            last = len(self._seen) == len(tokens)
            logits = self._decoder.step([Feed(self._slot, chunk, last)])
            if last:
                scores: Logits = logits[0, : self._vocabulary_size]
                return scores
