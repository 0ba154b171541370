"""The rule that keeps sequences within a grammar. llguidance says which tokens may come next."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelyard.errors import InputError
from modelyard.generation.decoder import Logits

# llguidance's own limits count the steps of a mask, and miss an ambiguous grammar whose every step grows slower.
SECONDS_A_TOKEN, SPARE_SECONDS = 0.005, 0.5  # of the processor's time


@dataclass(eq=False)
class _Cursor:
    """A matcher, the tokens that it has read, and what it allows after them."""

    matcher: Any
    read: list[int] = field(default_factory=list)
    allowed: NDArray[np.bool_] | None = None

    @property
    def has_choice(self) -> bool:
        """Whether more than one byte can come next."""
        return not (self.matcher.is_stopped() or self.matcher.compute_ff_bytes())


@dataclass(eq=False)
class GrammarRule:
    """It keeps a matcher for each live sequence, and moves the nearest one to whichever sequence it is asked about."""

    matcher: Any  # at the grammar's start. It is shared, and only ever copied
    stand_in: int  # the token that llguidance takes for the end
    ends: Sequence[int]  # the request's own end tokens
    start: int  # where the constrained text begins
    width: int = 1
    _cursors: list[_Cursor] = field(default_factory=list)
    _spare: float = SPARE_SECONDS

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        if len(tokens) >= self.start:
            np.copyto(scores, -np.inf, where=~self._allowed(self._moved_to(tokens))[: len(scores)])

    def forces(self, tokens: Sequence[int]) -> bool:
        """Whether only one token can follow."""
        if len(tokens) < self.start or (cursor := self._moved_to(tokens)).has_choice:
            return False
        return bool(np.count_nonzero(self._allowed(cursor)) == 1)

    def surely_allows(self, tokens: Sequence[int], token: int) -> bool:
        """A quick look at one token, where a mask may have to walk the whole vocabulary."""
        if len(tokens) < self.start or token in self.ends:
            return False
        cursor = self._moved_to(tokens)
        return cursor.has_choice and cursor.matcher.validate_tokens([token]) == 1

    def _moved_to(self, tokens: Sequence[int]) -> _Cursor:
        written = list(tokens[self.start :])
        cursor, shared = self._nearest(written)
        if cursor.read != written:
            if shared < len(cursor.read) and not cursor.matcher.rollback(len(cursor.read) - shared):
                cursor.matcher, shared = self.matcher.deep_copy(), 0  # some grammars cannot go back
            started = time.thread_time()
            cursor.matcher.consume_tokens(written[shared:])
            self._charge(time.thread_time() - started, len(written) - shared)
            cursor.read, cursor.allowed = written, None
        return cursor

    def _charge(self, seconds: float, tokens: int) -> None:
        self._spare = min(SPARE_SECONDS, self._spare + tokens * SECONDS_A_TOKEN - seconds)
        if self._spare < 0:
            raise InputError(f"The grammar is too complex to follow: a token takes it over {SECONDS_A_TOKEN} s.")

    def _allowed(self, cursor: _Cursor) -> NDArray[np.bool_]:
        if cursor.allowed is None:
            bits = np.frombuffer(cursor.matcher.compute_bitmask(), np.uint8)
            if cursor.matcher.is_error():
                raise InputError(f"The grammar is too complex to follow here: {cursor.matcher.get_error()[:300]}")
            cursor.allowed = allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
            may_end, allowed[self.stand_in] = allowed[self.stand_in], False
            allowed[[end for end in self.ends if end < len(allowed)]] = may_end
        return cursor.allowed

    def _nearest(self, written: list[int]) -> tuple[_Cursor, int]:
        """And how many tokens it shares. A cursor that has served a sibling in this step stays with that one."""
        free = [
            each for each in self._cursors if self.width == 1 or len(each.read) != len(written) or each.read == written
        ]
        if not free:
            self._cursors.append(_Cursor(self.matcher.deep_copy()))
            return self._cursors[-1], 0
        return max(((each, _shared(each.read, written)) for each in free), key=lambda pair: pair[1])


def _shared(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    return length if first[:length] == second[:length] else int(np.equal(first[:length], second[:length]).argmin())
