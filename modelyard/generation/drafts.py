"""Guesses a sequence's next tokens from its own past, so that one step can confirm several."""

from collections.abc import Sequence

_GRAM_SIZES = (4, 2)  # looked up in this order
_LONGEST_MATCH = 32


class Drafter:
    """Proposes what followed the sequence's last tokens when they last occurred. It serves one growing sequence."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # an n-gram, to the position after its latest occurrence
        self._indexed = 0
        self._misses = 0

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        """The longer the match, the longer the draft. Each miss in a row asks for a longer match."""
        for end in range(self._indexed, len(tokens)):
            for size in _GRAM_SIZES:
                if end >= size:
                    self._after[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)

        start = next(filter(None, (self._after.get(tuple(tokens[-size:])) for size in _GRAM_SIZES)), 0)
        matched = 0
        while matched < min(start, _LONGEST_MATCH) and tokens[start - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        period = len(tokens) - start  # a draft that runs past the end goes on repeating
        return [tokens[start + offset % period] for offset in range(min(limit, matched - self._misses))]

    def record(self, accepted: int, proposed: int) -> None:
        self._misses = 0 if accepted else self._misses + 1
