"""Greedy and sampled decoding: each sequence picks its own next token."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from modelyard.generation.decoder import Logits
from modelyard.generation.options import GenerationOptions
from modelyard.generation.search import Search, log_softmax


class Sampling(Search):
    def __post_init__(self) -> None:
        super().__post_init__()
        options = self.options
        self.width = options.num_return_sequences
        self._random = np.random.default_rng(options.seed) if options.samples else None
        self._scored = "num_return_sequences" in options.model_fields_set  # scores cost a softmax for each token
        self._greedy = not (options.samples or self._scored)
        self._totals = [0.0]
        self._chances: deque[float] = deque()  # drawn ahead for guesses, and then used by the real choices

    @property
    def widest(self) -> int:
        return self.width if len(self.live[0]) == self.prompt_length else len(self.live)

    @property
    def is_forced(self) -> bool:
        needs_scores = self._scored or self.options.logprobs is not None
        return bool(self.grammar and self.width == 1 and not needs_scores and self.grammar.forces(self.live[0]))

    def advance(self, logits: Logits) -> list[int]:
        self._note(logits)
        first_step = len(self.live[0]) == self.prompt_length
        copies = self.width if first_step else 1
        live, totals, parents = [], [], []
        for parent, (before, scores) in enumerate(zip(self.live, logits, strict=True)):
            self._apply_rules(before, scores, best_only=self._greedy)
            best = int(scores.argmax())
            self._check_best(scores[best])
            for _ in range(copies):
                token = self._choose(scores, best, 0)
                if self._chances:
                    self._chances.popleft()
                total = self._totals[parent] + (float(log_softmax(scores)[token]) if self._scored else 0)
                tokens = self._extended(parent, token)
                if ending := self._ending(tokens, self._rank(total, len(tokens))):
                    self._finish(ending)
                else:
                    live.append(tokens)
                    totals.append(total)
                    parents.append(parent)
        self.live, self._totals = live, totals
        return parents

    def guess(self, tokens: Sequence[int], scores: Logits) -> int | None:
        self._apply_rules(tokens, scores, best_only=self._greedy)
        best = int(scores.argmax())
        return self._choose(scores, best, len(tokens) - len(self.live[0])) if np.isfinite(scores[best]) else None

    def _choose(self, scores: Logits, best: int, ahead: int) -> int:
        """A guess uses the random number of the choice that it stands for, so like scores give the same token."""
        if self._random is None:
            return best
        while len(self._chances) <= ahead:
            self._chances.append(self._random.random())
        tokens, weights = candidates(scores, self.options)
        bounds = weights.cumsum()
        return int(tokens[bounds.searchsorted(self._chances[ahead] * bounds[-1])])


def candidates(scores: Logits, options: GenerationOptions) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens that survive temperature, top-k, top-p and min-p, and their relative probabilities."""
    floor = np.partition(scores, -options.top_k)[-options.top_k] if 0 < options.top_k < len(scores) else -np.inf
    tokens = np.flatnonzero((scores >= floor) & (scores > -np.inf))
    kept = scores[tokens].astype(np.float64)
    with np.errstate(over="ignore"):
        weights = np.exp((kept - kept.max()) / options.temperature)  # the likeliest token weighs 1
    least = options.min_p
    if options.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum()
        least = max(least, descending[mass.searchsorted(options.top_p * mass[-1])])
    survivors = weights >= least
    return tokens[survivors], weights[survivors]
