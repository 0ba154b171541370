"""Runs a native decoder graph for the engine, and keeps its attention cache as blocks within one budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from modelyard.generation.decoder import Claim, Feed, Logits
from modelyard.generation.prefixes import Prefixes
from modelyard.graphs.native.blocks import POSITIONS, write_layers
from modelyard.models.backends.onnx.lanes import Lane, Track, lanes_of
from modelyard.runtime.block_pool import BlockPool
from modelyard.runtime.session import Array, Session, View

KEPT_SOURCE_POSITIONS = 16_384  # an idle decoder keeps no more

Encode = Callable[[Sequence[Any]], Iterable[Sequence[Array] | Array]]
"""For each source, the keys and then the values of each cross-attention layer, as [heads, positions, size]."""


@dataclass(eq=False)
class Source:
    """What a decoder attends to beside its own tokens. It has no blocks until a step needs them."""

    context: Sized
    blocks: list[int] = field(default_factory=list)
    users: int = 0


@dataclass(eq=False)
class Chain:
    """A sequence, with a track for each lane."""

    source: Source | None
    tracks: list[Track]
    length: int = 0
    foreseen: int = 0


class Kept(NamedTuple):
    """What the tree of prefixes holds of some tokens: a block of each lane."""

    blocks: list[int]
    nbytes: int


class PagedDecoder:
    """Forks and like prompts hold the same blocks. Only a block that is still being filled is ever copied.

    Sequences that were opened with the same context share a source. It outlasts them until another takes its place, so
    one that is decoded again straight away is not computed again.
    """

    prefixes: Prefixes | None = None
    """It holds blocks of the same pools, and gives them up when the budget runs out."""

    def __init__(self, session: Session, budget: int, encode: Encode | None = None) -> None:
        self.budget = budget
        self.turning_point = float(session.metadata.get("turning_point", math.inf))
        self._session = session
        self._encode = encode
        self._vocabulary_size: int = session.outputs["logits"].shape[-1]
        self.reset()

    def reset(self) -> None:
        self.lanes = lanes_of(self._session, self.budget)
        self.longest_rewind = min((lane.longest_rewind for lane in self.lanes), default=math.inf)
        self._sources: dict[int, Source] = {}
        self._open = 0
        self._binding = self._session.bind()

    @property
    def used(self) -> int:
        """In bytes."""
        return sum(lane.pool.used * lane.pool.block_bytes for lane in self.lanes)

    def needed(self, claims: Sequence[Claim]) -> int:
        sources = {id(claim.context): claim.context for claim in claims if claim.context is not None}
        known = zip(*map(self._known_blocks, claims), strict=True)
        total = sum(self.lanes[0].blocks_for(len(each)) * self.lanes[0].pool.block_bytes for each in sources.values())
        return total + sum(lane.needed(claims, blocks) for lane, blocks in zip(self.lanes, known, strict=False))

    def can_reread(self, context: Sized, length: int) -> bool:
        """Whether it still holds this source, and has free blocks for a sequence of `length` tokens."""
        source, lane = self._sources.get(id(context)), self.lanes[0]
        room = self.used + lane.blocks_for(length) * lane.pool.block_bytes <= self.budget
        return bool(source and source.blocks) and room

    def open(self, contexts: Sequence[Any]) -> list[Chain]:
        sources = [None if each is None else self._sources.setdefault(id(each), Source(each)) for each in contexts]
        return [self._opened(Chain(source, [Track() for _ in self.lanes])) for source in sources]

    def foresee(self, slot: Chain, length: int) -> None:
        slot.foreseen = length

    def fork(self, slot: Chain) -> Chain:
        tracks = [lane.sharing(track.blocks, 0, track.first) for lane, track in self._tracks(slot)]
        return self._opened(Chain(slot.source, tracks, slot.length, slot.foreseen))

    def rewind(self, slot: Chain, count: int) -> None:
        slot.length -= count
        for lane, track in self._tracks(slot):
            lane.cut(track, slot.length)

    def release(self, slot: Chain) -> None:
        self.rewind(slot, slot.length)
        if slot.source:
            slot.source.users -= 1
        slot.source = None  # a finished request may be kept for long, and its slots with it
        self._open -= 1
        if not self._open:
            while sum(len(source.context) for source in self._sources.values()) > KEPT_SOURCE_POSITIONS:
                self._drop_idle_source()
            for lane in self.lanes:
                lane.pool.give_back()

    def read(self, slot: Chain, start: int, stop: int) -> Kept | None:
        if any(track.first > start // POSITIONS for track in slot.tracks):
            return None
        blocks = [lane.pool.hold(track.blocks[start // POSITIONS]) for lane, track in self._tracks(slot)]
        return Kept(blocks, sum(lane.pool.block_bytes for lane in self.lanes))

    def restore(self, slot: Chain, parts: Sequence[Kept]) -> None:
        slot.length = len(parts) * POSITIONS
        slot.tracks = [
            lane.sharing([part.blocks[place] for part in parts], slot.length) for place, lane in enumerate(self.lanes)
        ]

    def discard(self, part: Kept) -> None:
        for lane, block in zip(self.lanes, part.blocks, strict=True):
            lane.pool.drop(block)

    def step(self, feeds: Sequence[Feed], outputs: Mapping[str, Array] = {}) -> Logits:
        """`outputs` are arrays for further outputs of the graph to be written into."""
        for feed in feeds:  # what all of them give up comes before what any of them takes
            for lane, track in self._tracks(feed.slot):
                lane.slide(track, feed.slot.length)
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for chain, new, logit_count, _ in feeds:
            tokens += new
            positions += range(chain.length, chain.length + len(new))
            wanted += range(len(tokens) - logit_count, len(tokens))
            self._extend(chain, len(new))
        lists = {"input_ids": tokens, "positions": positions, "wanted": wanted}
        if "final_lengths" in self._session.inputs:
            lists["final_lengths"] = [max(chain.length, chain.foreseen) for chain, new, _, _ in feeds for _ in new]
        inputs = {name: np.array(values, np.int64) for name, values in lists.items()}
        if "sources" in self._session.inputs:
            inputs["sources"] = self._source_table(feeds)

        logits = np.empty((len(wanted), self._vocabulary_size), np.float32)
        binding = self._session.bind() if outputs else self._binding
        for place, lane in enumerate(self.lanes):
            rows = [[len(new), chain.length, *chain.tracks[place].blocks] for chain, new, _, _ in feeds]
            inputs[f"{lane.prefix}sequences"] = _table(rows)
            binding.input(f"{lane.prefix}cache", View.of(lane.pool.array))
        for name, array in {"logits": logits, **outputs}.items():
            binding.output(name, View.of(array))
        binding.run(inputs)
        return logits

    def _opened(self, chain: Chain) -> Chain:
        self._open += 1
        if chain.source:
            chain.source.users += 1
        return chain

    def _tracks(self, chain: Chain) -> Iterator[tuple[Lane, Track]]:
        return zip(self.lanes, chain.tracks, strict=True)

    def _known_blocks(self, claim: Claim) -> list[list[int]]:
        """In each lane, the full blocks that a request holds, or that it will find among the prefixes."""
        if slot := claim.slot:
            return [track.blocks[: slot.length // lane.span] for lane, track in self._tracks(slot)]
        recalls = claim.recalls and claim.length < self.turning_point
        kept = self.prefixes.peek(claim.prompt) if self.prefixes and recalls else []
        return [[part.blocks[place] for part in kept] for place in range(len(self.lanes))]

    def _extend(self, chain: Chain, count: int) -> None:
        for lane, track in self._tracks(chain):
            pool, blocks = lane.pool, track.blocks
            if chain.length % lane.span and pool.holders[shared := blocks[-1]] > 1:
                blocks[-1] = self._take(pool)
                pool.array[blocks[-1]] = pool.array[shared]
                pool.drop(shared)
            while len(blocks) * lane.span < chain.length + count:
                blocks.append(self._take(pool))
        chain.length += count

    def _take(self, pool: BlockPool) -> int:
        while self.used + pool.block_bytes > self.budget:
            if not (self._drop_idle_source() or (self.prefixes and self.prefixes.evict())):
                break
        if sum(lane.pool.resident_bytes for lane in self.lanes) + pool.block_bytes > self.budget:
            for other in (lane.pool for lane in self.lanes if lane.pool is not pool):
                other.give_back(everything=True)
        return pool.take()

    def _source_table(self, feeds: Sequence[Feed]) -> Array:
        """Neighbours with one source, as beams are, share a row, and so read its keys together."""
        self._fill(list({feed.slot.source: None for feed in feeds if not feed.slot.source.blocks}))
        rows: list[list[int]] = []
        previous = None
        for chain, new, _, _ in feeds:
            if chain.source is not previous:
                rows.append([0, len(chain.source.context), *chain.source.blocks])
            rows[-1][0] += len(new)
            previous = chain.source
        return _table(rows)

    def _fill(self, sources: Sequence[Source]) -> None:
        assert self._encode
        lane = self.lanes[0]
        for source, tensors in zip(sources, self._encode([source.context for source in sources]), strict=True):
            self._drop_idle_source()
            source.blocks = [self._take(lane.pool) for _ in range(lane.blocks_for(len(source.context)))]
            write_layers(lane.pool.array, source.blocks, tensors)

    def _drop_idle_source(self) -> bool:
        """The oldest, if there is one."""
        key = next((key for key, source in self._sources.items() if not source.users), None)
        for block in () if key is None else self._sources.pop(key).blocks:
            self.lanes[0].pool.drop(block)
        return key is not None


def _table(rows: Sequence[list[int]]) -> Array:
    width = max(map(len, rows))
    return np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
