"""The model's own log-probabilities of the tokens that it read or wrote, before any rule or temperature."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from modelyard.generation.decoder import Logits


class Scored(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # the alternatives, the likeliest first


class Tokens(list[int]):
    """A sequence that also has the scores of its generated tokens, if they were asked for."""

    def __init__(self, tokens: Iterable[int], scored: tuple[Scored, ...] = ()) -> None:
        super().__init__(tokens)
        self.scored = scored


def scored_of(tokens: Sequence[int]) -> tuple[Scored, ...]:
    return tokens.scored if isinstance(tokens, Tokens) else ()


def alternatives(logprobs: Logits, count: int, also: Sequence[int]) -> dict[int, float]:
    """The `count` likeliest tokens, and those of `also` that exist."""
    count = min(count, len(logprobs))
    ids = {*np.argpartition(logprobs, -count)[-count:].tolist()} if count else set()
    ids.update(id for id in also if id < len(logprobs))
    return dict(sorted(((id, float(logprobs[id])) for id in ids), key=lambda pair: (-pair[1], pair[0])))
