"""Prompts from WikiText-2, and races at continuing them."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from benchmarks import data
from benchmarks.engines.checkpoints import load_tokenizer
from benchmarks.harness import Turn, log
from benchmarks.races import Race, race

WARM_UP_TOKENS = 3


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        """A workload that stops at its first token measures the reading of the prompt."""
        return self.streams * (self.new_tokens if self.new_tokens > 1 else self.prompt_tokens)

    @property
    def shape(self) -> str:
        return f"{self.streams} x ({self.prompt_tokens} in, {self.new_tokens} out)"

    def race(
        self,
        turns: Mapping[str, Turn],
        prompts: Sequence[list[str]],
        screened: Collection[str] = (),
        classes: Collection[Collection[str]] = (),
    ) -> Race:
        """The first of the prompts warm the engines up, and each of the others makes a round."""
        log(self.name)
        warm_up, rounds = (prompts[0], min(self.new_tokens, WARM_UP_TOKENS)), prompts[1:]
        result = race(turns, warm_up, [(each, self.new_tokens) for each in rounds], screened, classes)
        for name, replies in result.replies.items():
            for completions in (reply.value for reply in replies if reply.value is not None):
                sizes = [(completion.prompt_tokens, len(completion.token_ids)) for completion in completions]
                if sizes != [(self.prompt_tokens, self.new_tokens)] * self.streams:
                    sys.exit(f"{name} did not do the work of {self.shape}: its tokens in and out were {sizes}")
        return result


class Corpus:
    """Hands out prompts that never repeat."""

    def __init__(self, model: str) -> None:
        self._tokenizer = load_tokenizer(model)
        self.token_ids: list[int] = self._tokenizer.encode(data.wikitext()).ids
        self._unread = iter(self.token_ids)

    def prompts(self, workload: Workload) -> list[str]:
        return [self._prompt(workload.prompt_tokens) for _ in range(workload.streams)]

    def schedule(self, workloads: Sequence[Workload], rounds: int) -> dict[Workload, Sequence[list[str]]]:
        """Prompts for a warm-up and for each round. A round's do not depend on how many rounds follow."""
        by_round = [[self.prompts(workload) for workload in workloads] for _ in range(1 + rounds)]
        return dict(zip(workloads, zip(*by_round, strict=True), strict=True))

    def _prompt(self, length: int) -> str:
        while len(token_ids := list(islice(self._unread, length))) == length:
            text = self._tokenizer.decode(token_ids)
            if self._tokenizer.encode(text).ids == token_ids:  # a cut inside a character does not come back
                return text
        sys.exit("The text has run out of prompts: ask for fewer rounds")
