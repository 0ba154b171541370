"""Rules that change a sequence's scores before its next token is chosen."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

import numpy as np

from modelyard.errors import ConfigError
from modelyard.generation.decoder import Logits
from modelyard.generation.options import GenerationOptions

Rule = Callable[[Sequence[int], Logits], None]
"""Given the tokens so far, prompt included, it edits the next token's scores in place."""


def penalise_repeats(penalty: float, tokens: Sequence[int], scores: Logits) -> None:
    ids = np.asarray(tokens)
    seen = scores[ids]
    scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)


def penalise_generated(frequency: float, presence: float, start: int, tokens: Sequence[int], scores: Logits) -> None:
    """As OpenAI's penalties do: the prompt does not count."""
    ids, counts = np.unique(np.asarray(tokens[start:], np.intp), return_counts=True)
    scores[ids] -= counts * frequency + presence


def add_bias(biases: Mapping[int, float], tokens: Sequence[int], scores: Logits) -> None:
    if max(biases) >= len(scores):
        raise ConfigError(f"logit_bias names the token {max(biases):,}, and the model has {len(scores):,}.")
    scores[list(biases)] += list(biases.values())


def forbid_repeated_ngrams(size: int, tokens: Sequence[int], scores: Logits) -> None:
    if len(tokens) >= size:
        ids = np.asarray(tokens)
        grams = np.lib.stride_tricks.sliding_window_view(ids, size)
        repeats = (grams[:, :-1] == ids[len(ids) - size + 1 :]).all(axis=1)
        scores[grams[repeats, -1]] = -np.inf


def forbid_words(words: Sequence[tuple[int, ...]], tokens: Sequence[int], scores: Logits) -> None:
    for *start, last in words:
        if not start or list(tokens[-len(start) :]) == start:
            scores[_known([last], scores)] = -np.inf


def forbid(ids: Sequence[int], positions: Container[int], tokens: Sequence[int], scores: Logits) -> None:
    if len(tokens) in positions:
        scores[_known(ids, scores)] = -np.inf


def force(ids: Sequence[int], position: int, tokens: Sequence[int], scores: Logits) -> None:
    """Allow only some tokens at one position."""
    if len(tokens) == position:
        scores[:] = -np.inf
        scores[_known(ids, scores)] = 0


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
    penalties = options.frequency_penalty, options.presence_penalty
    candidates: list[tuple[object, Rule]] = [
        (options.repetition_penalty != 1, partial(penalise_repeats, options.repetition_penalty)),
        (any(penalties), partial(penalise_generated, *penalties, prompt_length)),
        (options.logit_bias, partial(add_bias, options.logit_bias)),
        (options.no_repeat_ngram_size, partial(forbid_repeated_ngrams, options.no_repeat_ngram_size)),
        (bad_words, partial(forbid_words, bad_words)),
        (least > 0, partial(forbid, options.eos_token_id, range(prompt_length + least))),
        (forced_first, partial(force, forced_first, 1)),
        (options.forced_eos_token_id, partial(force, options.forced_eos_token_id, max_length - 1)),
        (options.suppress_tokens, partial(forbid, options.suppress_tokens, range(max_length))),
        (options.begin_suppress_tokens, partial(forbid, options.begin_suppress_tokens, [first_free])),
        (options.renormalize_logits, renormalize),
    ]
    return [rule for wanted, rule in candidates if wanted]
