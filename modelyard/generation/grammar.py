"""The rule that keeps sequences within a grammar. llguidance says which tokens may come next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelyard.errors import InputError
from modelyard.generation.decoder import Logits


@dataclass(eq=False)
class _Cursor:
    """A matcher, the tokens that it has read, and what it allows after them."""

    matcher: Any
    read: list[int] = field(default_factory=list)
    allowed: NDArray[np.bool_] | None = None


@dataclass(eq=False)
class GrammarRule:
    """It keeps a matcher for each live sequence, and moves the nearest one to whichever sequence it is asked about."""

    matcher: Any  # at the grammar's start. It is shared, and only ever copied
    stand_in: int  # the token that llguidance takes for the end
    ends: Sequence[int]  # the request's own end tokens
    start: int  # where the constrained text begins
    width: int = 1
    _cursors: list[_Cursor] = field(default_factory=list)

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        if (allowed := self._allowed(tokens)) is not None:
            np.putmask(scores, ~allowed[: len(scores)], -np.inf)

    def forces(self, tokens: Sequence[int]) -> bool:
        """Whether only one token can follow."""
        return (allowed := self._allowed(tokens)) is not None and np.count_nonzero(allowed) == 1

    def _allowed(self, tokens: Sequence[int]) -> NDArray[np.bool_] | None:
        written = list(tokens[self.start :])
        if len(tokens) < self.start:
            return None
        cursor, shared = self._nearest(written)
        if cursor.allowed is None or cursor.read != written:
            if shared < len(cursor.read) and not cursor.matcher.rollback(len(cursor.read) - shared):
                cursor.matcher, shared = self.matcher.deep_copy(), 0  # some grammars cannot go back
            cursor.matcher.consume_tokens(written[shared:])
            allowed = np.frombuffer(cursor.matcher.compute_logit_bias(), np.uint8) != 0
            if cursor.matcher.is_error():
                raise InputError(f"The grammar is too complex to follow here: {cursor.matcher.get_error()[:300]}")
            may_end, allowed[self.stand_in] = allowed[self.stand_in], False
            allowed[[end for end in self.ends if end < len(allowed)]] = may_end
            cursor.read, cursor.allowed = written, allowed
        return cursor.allowed

    def _nearest(self, written: list[int]) -> tuple[_Cursor, int]:
        """And how many tokens it shares. A cursor that has served a sibling in this step stays with that one."""
        free = [each for each in self._cursors if self.width == 1 or len(each.read) != len(written)]
        if not free:
            self._cursors.append(_Cursor(self.matcher.deep_copy()))
            return self._cursors[-1], 0
        return max(((each, _shared(each.read, written)) for each in free), key=lambda pair: pair[1])


def _shared(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    return length if first[:length] == second[:length] else int(np.equal(first[:length], second[:length]).argmin())
