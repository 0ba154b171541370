"""The lanes of a paged cache. Each has its own pool of blocks, and a sequence has a track of blocks in each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from modelyard.generation.decoder import DRAFT_TOKENS, STEP_TOKENS, Claim
from modelyard.graphs.native.blocks import POSITIONS, STATE, WHOLE, WINDOW
from modelyard.runtime.block_pool import BlockPool
from modelyard.runtime.session import Session

_ENDLESS = 2**31


@dataclass(eq=False)
class Track:
    """A sequence's blocks, in order. Those before `first` have left the window, and are no longer its own."""

    blocks: list[int] = field(default_factory=list)
    first: int = 0


@dataclass(eq=False)
class Lane:
    """The graph's inputs for it start with `prefix`. A state is a block that spans any number of positions."""

    prefix: str
    pool: BlockPool
    span: int = POSITIONS  # of a block
    reach: int = _ENDLESS  # how many of its last positions a sequence keeps
    longest_rewind: float = math.inf

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.span)

    def sharing(self, blocks: Sequence[int], length: int, first: int = 0) -> Track:
        """A new track, which holds those of some blocks that a sequence of that length needs."""
        track = Track(list(blocks), max(first, self._first_needed(length)))
        for block in track.blocks[track.first :]:
            self.pool.hold(block)
        return track

    def slide(self, track: Track, length: int) -> None:
        while track.first < self._first_needed(length):
            self.pool.drop(track.blocks[track.first])
            track.first += 1

    def cut(self, track: Track, length: int) -> None:
        while len(track.blocks) > max(track.first, self.blocks_for(length)):
            self.pool.drop(track.blocks.pop())

    def needed(self, claims: Sequence[Claim], known: Sequence[Sequence[int]]) -> int:
        """In bytes. `known` has the blocks that each claim holds already, or will find.

        Beams count as sharing their prompt alone, since that is all that they share after being set back.
        """
        held: set[int] = set()
        count = 0
        for (_, _, width, prompt, length, pending, _), blocks in zip(claims, known, strict=True):
            if length > self.reach:
                count += width * (self.blocks_for(min(length, self.reach + min(pending, STEP_TOKENS))) + 1)
            else:
                whole = len(prompt) // self.span
                held.update(own := blocks[:whole])
                count += whole - len(own) + width * (self.blocks_for(length) - whole)
        return (count + len(held)) * self.pool.block_bytes

    def _first_needed(self, length: int) -> int:
        return max(0, length - self.reach) // self.span


def lanes_of(session: Session, budget: int) -> list[Lane]:
    """Those that a native decoder graph has."""
    reach = int(session.metadata.get("window", 0)) + DRAFT_TOKENS
    kinds = {WHOLE: (), WINDOW: (POSITIONS, reach, DRAFT_TOKENS), STATE: (_ENDLESS, _ENDLESS, 0)}
    return [
        Lane(prefix, BlockPool(port.shape[1], budget), *settings)
        for prefix, settings in kinds.items()
        if (port := session.inputs.get(f"{prefix}cache"))
    ]
