"""Runs a native decoder graph for the engine, and keeps its attention cache as blocks of one pool."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from modelyard.generation.decoder import Claim, Feed, Logits
from modelyard.generation.prefixes import Prefixes
from modelyard.graphs.native.blocks import POSITIONS, write_layers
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
    """A sequence's blocks, in order."""

    source: Source | None
    blocks: list[int] = field(default_factory=list)
    length: int = 0


class Kept(NamedTuple):
    """A block that the tree of prefixes holds."""

    block: int
    nbytes: int


class PagedDecoder:
    """Forks and like prompts hold the same blocks. Only a block that is still being filled is ever copied.

    Sequences that were opened with the same context share a source. It outlasts them until another takes its place, so
    one that is decoded again straight away is not computed again.
    """

    prefixes: Prefixes | None = None
    """It holds blocks of the same pool, and gives them up when that runs out."""

    def __init__(self, session: Session, budget: int, encode: Encode | None = None) -> None:
        self.budget = budget
        self._session = session
        self._encode = encode
        self._vocabulary_size: int = session.outputs["logits"].shape[-1]
        self.reset()

    def reset(self) -> None:
        self.pool = BlockPool(self._session.inputs["cache"].shape[1], self.budget)
        self._sources: dict[int, Source] = {}
        self._open = 0
        self._binding = self._session.bind()

    @property
    def used(self) -> int:
        return self.pool.used * self.pool.block_bytes

    def needed(self, claims: Sequence[Claim]) -> int:
        """Beams count as sharing their prompt alone, since that is all that they share after being set back."""
        held: set[int] = set()
        sources = {id(claim.context): claim.context for claim in claims if claim.context is not None}
        count = sum(_blocks_for(len(context)) for context in sources.values())
        for slot, _, width, prompt, length, _ in claims:
            whole = len(prompt) // POSITIONS
            if slot:
                own = slot.blocks[: min(whole, slot.length // POSITIONS)]
            else:
                own = [kept.block for kept in self.prefixes.peek(prompt)] if self.prefixes else []
            held.update(own)
            count += whole - len(own) + width * (_blocks_for(length) - whole)
        return (count + len(held)) * self.pool.block_bytes

    def open(self, contexts: Sequence[Any]) -> list[Chain]:
        sources = [None if each is None else self._sources.setdefault(id(each), Source(each)) for each in contexts]
        return [self._new_chain(source) for source in sources]

    def fork(self, slot: Chain) -> Chain:
        chain = self._new_chain(slot.source)
        chain.blocks, chain.length = [self.pool.hold(block) for block in slot.blocks], slot.length
        return chain

    def rewind(self, slot: Chain, count: int) -> None:
        slot.length -= count
        while len(slot.blocks) > _blocks_for(slot.length):
            self.pool.drop(slot.blocks.pop())

    def release(self, slot: Chain) -> None:
        self.rewind(slot, slot.length)
        if slot.source:
            slot.source.users -= 1
        slot.source = None  # a finished request may be kept for long, and its slots with it
        self._open -= 1
        if not self._open:
            while sum(len(source.context) for source in self._sources.values()) > KEPT_SOURCE_POSITIONS:
                self._drop_idle_source()
            self.pool.give_back()

    def read(self, slot: Chain, start: int, stop: int) -> Kept:
        return Kept(self.pool.hold(slot.blocks[start // POSITIONS]), self.pool.block_bytes)

    def restore(self, slot: Chain, parts: Sequence[Kept]) -> None:
        slot.blocks, slot.length = [self.pool.hold(part.block) for part in parts], len(parts) * POSITIONS

    def discard(self, part: Kept) -> None:
        self.pool.drop(part.block)

    def step(self, feeds: Sequence[Feed], outputs: Mapping[str, Array] = {}) -> Logits:
        """`outputs` are arrays for further outputs of the graph to be written into."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for chain, new, logit_count, _ in feeds:
            tokens += new
            positions += range(chain.length, chain.length + len(new))
            wanted += range(len(tokens) - logit_count, len(tokens))
            self._extend(chain, len(new))
        lists = {"input_ids": tokens, "positions": positions, "wanted": wanted}
        inputs = {name: np.array(values, np.int64) for name, values in lists.items()}
        inputs["sequences"] = _table([[len(new), chain.length, *chain.blocks] for chain, new, _, _ in feeds])
        if "sources" in self._session.inputs:
            inputs["sources"] = self._source_table(feeds)

        logits = np.empty((len(wanted), self._vocabulary_size), np.float32)
        binding = self._session.bind() if outputs else self._binding
        binding.input("cache", View.of(self.pool.array))
        for name, array in {"logits": logits, **outputs}.items():
            binding.output(name, View.of(array))
        binding.run(inputs)
        return logits

    def _new_chain(self, source: Source | None) -> Chain:
        self._open += 1
        if source:
            source.users += 1
        return Chain(source)

    def _extend(self, chain: Chain, count: int) -> None:
        pool = self.pool
        if chain.length % POSITIONS and pool.holders[shared := chain.blocks[-1]] > 1:
            chain.blocks[-1] = self._take()
            pool.array[chain.blocks[-1]] = pool.array[shared]
            pool.drop(shared)
        chain.length += count
        while len(chain.blocks) * POSITIONS < chain.length:
            chain.blocks.append(self._take())

    def _take(self) -> int:
        while self.pool.used == self.pool.capacity:
            if not (self._drop_idle_source() or (self.prefixes and self.prefixes.evict())):
                break
        return self.pool.take()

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
        for source, tensors in zip(sources, self._encode([source.context for source in sources]), strict=True):
            self._drop_idle_source()
            source.blocks = [self._take() for _ in range(_blocks_for(len(source.context)))]
            write_layers(self.pool.array, source.blocks, tensors)

    def _drop_idle_source(self) -> bool:
        """The oldest, if there is one."""
        key = next((key for key, source in self._sources.items() if not source.users), None)
        for block in () if key is None else self._sources.pop(key).blocks:
            self.pool.drop(block)
        return key is not None


def _blocks_for(positions: int) -> int:
    return -(-positions // POSITIONS)


def _table(rows: Sequence[list[int]]) -> Array:
    width = max(map(len, rows))
    return np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
