"""What all ways of choosing tokens have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from modelyard.errors import ConfigError, ModelError
from modelyard.generation.decoder import Logits
from modelyard.generation.grammar import GrammarRule
from modelyard.generation.logprobs import Scored, Tokens, alternatives, scored_of
from modelyard.generation.options import GenerationOptions
from modelyard.generation.rules import rules_for

FinishReason = Literal["stop", "length"]

StopCheck = Callable[[Sequence[int]], bool]
"""Given the tokens so far, prompt included, it says whether the last one completed a stop string."""


class Hypothesis(NamedTuple):
    tokens: list[int]  # the continuation, without its end token
    finish_reason: FinishReason
    score: float


@dataclass(eq=False)
class Search(ABC):
    """Grows a prompt into finished hypotheses, one token a step."""

    prompt: Sequence[int]
    options: GenerationOptions
    max_length: int
    stops: StopCheck | None

    def __post_init__(self) -> None:
        self.width = 1  # the most sequences that are ever live at once
        self.prompt_length = len(self.prompt)
        self.rules = rules_for(self.options, self.prompt_length, self.max_length)
        self.live = [list(self.prompt)]
        self.finished: list[Hypothesis] = []  # best first
        self.grammar: GrammarRule | None = None
        self._logprobs: list[tuple[Logits, dict[int, float]]] = []  # of this step, for each live sequence

    def constrain(self, grammar: GrammarRule) -> None:
        self.grammar, grammar.width = grammar, self.width

    @property
    def is_forced(self) -> bool:
        """Whether its next token is known without the model, whose scores then change nothing."""
        return False

    @property
    def widest(self) -> int:
        """The most sequences that can be live from now on."""
        return self.width

    @abstractmethod
    def advance(self, logits: Logits) -> list[int]:
        """Take the logits of each live sequence. Returns, for each one that is live now, the index of its parent."""

    def guess(self, tokens: Sequence[int], scores: Logits) -> int | None:
        """What it would choose after `tokens`, which continue its single sequence. Asking changes no later choice."""
        return None

    def _note(self, logits: Logits) -> None:
        """Call it before the rules change the scores."""
        if (count := self.options.logprobs) is not None:
            also = self.options.logprob_token_ids
            self._logprobs = [(row, alternatives(row, count, also)) for row in log_softmax(logits)]

    def _extended(self, parent: int, token: int) -> list[int]:
        before = self.live[parent]
        if not self._logprobs:
            return [*before, token]
        row, top = self._logprobs[parent]
        return Tokens([*before, token], (*scored_of(before), Scored(token, float(row[token]), top)))

    def _apply_rules(self, tokens: Sequence[int], scores: Logits, *, best_only: bool = False) -> None:
        """A grammar comes first, so that the rules see only what it allows. With `best_only`, it may not be needed."""
        if self.grammar and not best_only:
            self.grammar(tokens, scores)
        for rule in self.rules:
            rule(tokens, scores)
        if self.grammar and best_only and not self.grammar.surely_allows(tokens, int(scores.argmax())):
            self.grammar(tokens, scores)

    def _check_best(self, score: float) -> None:
        """NaN is an error, never text."""
        if score == -np.inf and self.grammar and (names := self.options.forbidding):
            raise ConfigError(
                f"At token {len(self.live[0]) - self.prompt_length + 1:,}, {' or '.join(names)} forbids all that "
                "the grammar allows. The answer may be whole already. Lift that option, or allow other answers."
            )
        if score == -np.inf:
            raise ConfigError("The options forbid every token, so there is none to choose.")
        if not np.isfinite(score):
            raise ModelError(
                "The model's logits are not finite. Its weights are damaged, or overflow in this precision."
            )

    def _ending(self, tokens: list[int], score: float) -> Hypothesis | None:
        """The finished hypothesis, if the last token ends the sequence."""
        if tokens[-1] in self.options.eos_token_id:
            return Hypothesis(Tokens(tokens[self.prompt_length : -1], scored_of(tokens)[:-1]), "stop", score)
        if self.stops is not None and self.stops(tokens):
            return Hypothesis(Tokens(tokens[self.prompt_length :], scored_of(tokens)), "stop", score)
        if len(tokens) >= self.max_length:
            return Hypothesis(Tokens(tokens[self.prompt_length :], scored_of(tokens)), "length", score)
        return None

    def _rank(self, total_log_probability: float, length: int) -> float:
        return float(total_log_probability / (length - self.prompt_length) ** self.options.length_penalty)

    def _finish(self, hypothesis: Hypothesis) -> None:
        self.finished.append(hypothesis)
        self.finished.sort(key=lambda finished: -finished.score)


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
