"""Rules that change a sequence's scores before its next token is chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modelyard.generation.decoder import Logits
from modelyard.generation.options import GenerationOptions

Rule = Callable[[Sequence[int], Logits], None]
"""Given the tokens so far, prompt included, it edits the next token's scores in place."""


@dataclass(frozen=True)
class RepetitionPenalty:
    penalty: float

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        ids = np.asarray(tokens)
        seen = scores[ids]
        scores[ids] = np.where(seen < 0, seen * self.penalty, seen / self.penalty)


@dataclass(frozen=True)
class NoRepeatedNgram:
    size: int

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        if len(tokens) >= self.size:
            ids = np.asarray(tokens)
            grams = np.lib.stride_tricks.sliding_window_view(ids, self.size)
            repeats = (grams[:, :-1] == ids[len(ids) - self.size + 1 :]).all(axis=1)
            scores[grams[repeats, -1]] = -np.inf


@dataclass(frozen=True)
class BadWords:
    words: Sequence[tuple[int, ...]]

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        for *start, last in self.words:
            if not start or list(tokens[-len(start) :]) == start:
                scores[_known([last], scores)] = -np.inf


@dataclass(frozen=True)
class Forbid:
    """Forbid some tokens at the positions from `start` up to `until`."""

    ids: Sequence[int]
    start: int = 0
    until: float = np.inf

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        if self.start <= len(tokens) < self.until:
            scores[_known(self.ids, scores)] = -np.inf


@dataclass(frozen=True)
class Force:
    """Allow only some tokens at one position."""

    ids: Sequence[int]
    position: int

    def __call__(self, tokens: Sequence[int], scores: Logits) -> None:
        if len(tokens) == self.position:
            scores[:] = -np.inf
            scores[_known(self.ids, scores)] = 0


def renormalize(tokens: Sequence[int], scores: Logits) -> None:
    """Make the scores log-probabilities again, after the other rules. It changes how beams compare."""
    if np.isfinite(best := scores.max()):
        scores -= best
        scores -= np.log(np.exp(scores).sum())


def _known(ids: Sequence[int], scores: Logits) -> list[int]:
    """Checkpoints do name tokens beyond their vocabulary. Such a token is never chosen anyway."""
    return [token for token in ids if token < len(scores)]


def rules_for(options: GenerationOptions, prompt_length: int, max_length: int) -> list[Rule]:
    """The rules that the options ask for, in transformers' order."""
    least = options.least_tokens_after(prompt_length)
    bad_words = [word for word in options.bad_words_ids if len(word) > 1 or word[0] not in options.eos_token_id]
    forced_first = () if options.forced_bos_token_id is None else (options.forced_bos_token_id,)
    first_free = prompt_length + (prompt_length == 1 and bool(forced_first))
    candidates: list[tuple[object, Rule]] = [
        (options.repetition_penalty != 1, RepetitionPenalty(options.repetition_penalty)),
        (options.no_repeat_ngram_size, NoRepeatedNgram(options.no_repeat_ngram_size)),
        (bad_words, BadWords(bad_words)),
        (least > 0, Forbid(options.eos_token_id, until=prompt_length + least)),
        (forced_first, Force(forced_first, 1)),
        (options.forced_eos_token_id, Force(options.forced_eos_token_id, max_length - 1)),
        (options.suppress_tokens, Forbid(options.suppress_tokens)),
        (options.begin_suppress_tokens, Forbid(options.begin_suppress_tokens, first_free, first_free + 1)),
        (options.renormalize_logits, renormalize),
    ]
    return [rule for wanted, rule in candidates if wanted]
