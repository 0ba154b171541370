"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

# Prompts are fed in chunks, which bounds a step's memory.
STEP_TOKENS = 512
DRAFT_TOKENS = 16  # of a step with drafts

Slot = Any
"""The decoder's own handle on the state of one sequence."""


class Feed(NamedTuple):
    slot: Slot
    tokens: Sequence[int]  # to add to the sequence; at least one
    logit_count: int  # for how many of the last of them logits are wanted
    best_only: bool = False  # accepted for older plugins, and has no effect


class Claim(NamedTuple):
    """What a request will hold of the attention cache, once the model has seen all of its tokens."""

    slot: Slot  # its first, or None if it has not started
    context: Any
    width: int  # sequences
    prompt: Sequence[int]  # the start that they share
    length: int  # of each
    pending: int  # how many of those tokens its next step may add to the cache
    recalls: bool = True  # whether it starts from a cached prefix, where there is one


@runtime_checkable
class Room(Protocol):
    """A decoder whose attention cache has a limit. Whatever is within it can be stepped."""

    budget: int

    longest_rewind: float
    """How far back from its greatest length a sequence can go. A window forgets, and a state cannot go back at all."""

    turning_point: float
    """A sequence that grows past this length must be read again, since all of its positions then turn differently."""

    @property
    def used(self) -> int:
        """The bytes that it holds now."""

    def foresee(self, slot: Slot, length: int) -> None:
        """Say how many tokens a new sequence has to read, so that it starts on the right side of the turning point."""

    def needed(self, claims: Sequence[Claim]) -> int:
        """The bytes that some requests take together."""


class Decoder(Protocol):
    """The engine calls these from one thread at a time."""

    def open(self, contexts: Sequence[Any]) -> list[Slot]:
        """An empty sequence for each context: what the model attends to beside its own tokens, or None."""

    def fork(self, slot: Slot) -> Slot:
        """A new sequence with the same past."""

    def rewind(self, slot: Slot, count: int) -> None:
        """Forget a sequence's last tokens."""

    def release(self, slot: Slot) -> None: ...

    def step(self, feeds: Sequence[Feed]) -> Logits:
        """Advance every open sequence. Returns the wanted logits, [count, vocabulary], in the order of `feeds`."""

    def reset(self) -> None:
        """Forget every sequence."""


def read_rows(decoder: Decoder, rows: Sequence[Sequence[int]], contexts: Sequence[Any], step: int) -> list[Logits]:
    """The logits after every token of some sequences, which share their steps. Each feeds `step` tokens at a time."""
    slots, parts = decoder.open(contexts), [list[Logits]() for _ in rows]
    if isinstance(decoder, Room):
        for slot, row in zip(slots, rows, strict=True):
            decoder.foresee(slot, len(row))
    for start in range(0, max(map(len, rows)), step):
        chunks = {place: row[start : start + step] for place, row in enumerate(rows) if row[start:]}
        logits = decoder.step([Feed(slots[place], chunk, len(chunk)) for place, chunk in chunks.items()])
        for place, chunk in chunks.items():
            parts[place].append(logits[: len(chunk)])
            logits = logits[len(chunk) :]
            if start + step >= len(rows[place]):
                decoder.release(slots[place])
    return list(map(np.concatenate, parts))
