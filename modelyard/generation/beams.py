"""Beam search, with transformers' rules for ranking and for stopping."""

import numpy as np

from modelyard.generation.decoder import Logits
from modelyard.generation.search import Search, log_softmax


class BeamSearch(Search):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.width = self.options.num_beams
        self._totals = np.zeros(1, np.float32)

    def advance(self, logits: Logits) -> list[int]:
        self._note(logits)
        scores = log_softmax(logits)
        for tokens, row in zip(self.live, scores, strict=True):
            self._apply_rules(tokens, row)
        scores += self._totals[:, None]
        self._check_best(scores.max())

        live: list[list[int]] = []
        parents, totals = [], []
        for place, (parent, token) in enumerate(self._best(scores)):
            tokens, total = self._extended(parent, token), scores[parent, token]
            if ending := self._ending(tokens, self._rank(total, len(tokens))):
                if place < self.width:  # further down, candidates are only spares that keep the beam full
                    self._finish(ending)
            elif len(live) < self.width:
                live.append(tokens)
                parents.append(parent)
                totals.append(total)
        del self.finished[self.width :]
        self.live, self._totals = live, np.array(totals, np.float32)
        if live and self._cannot_improve():
            self.live, parents = [], []
        return parents

    def _best(self, scores: Logits) -> list[tuple[int, int]]:
        """Enough (beam, token) pairs to fill the beam even if every end token is among them, best first."""
        flat = scores.ravel()
        count = min(self.width * max(2, 1 + len(self.options.eos_token_id)), len(flat))
        top = np.flatnonzero((flat >= np.partition(flat, -count)[-count]) & (flat > -np.inf))
        return [divmod(int(index), scores.shape[1]) for index in top[np.argsort(-flat[top], kind="stable")[:count]]]

    def _cannot_improve(self) -> bool:
        if len(self.finished) < self.width:
            return False
        if self.options.early_stopping is True:
            return True
        gains_from_length = self.options.early_stopping == "never" and self.options.length_penalty > 0
        length = self.max_length if gains_from_length else len(self.live[0])
        return self._rank(self._totals[0], length) <= self.finished[-1].score
