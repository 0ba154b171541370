"""Keeps what was computed for the starts of earlier sequences, so that a later one with the same start can skip it."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from modelyard.generation.decoder import Slot

BLOCK_TOKENS = 16


class Keeping(Protocol):
    """A decoder that can hand out the state of some tokens, and take it back. A state has `nbytes`."""

    def read(self, slot: Slot, start: int, stop: int) -> Any:
        """None if a window has forgotten those tokens."""

    def restore(self, slot: Slot, parts: Sequence[Any]) -> None:
        """Give an empty sequence the past that `read` returned, part after part."""

    def discard(self, part: Any) -> None: ...


@dataclass(eq=False)
class _Block:
    state: Any


_Key = tuple[_Block | None, tuple[int, ...]]  # the block before, and a block's own tokens


class Prefixes:
    """A tree of blocks, in which sequences that start alike share a branch. The least recently used leaf goes first."""

    def __init__(self, decoder: Keeping, max_bytes: int) -> None:
        self._decoder = decoder
        self._max_bytes = max_bytes
        self._blocks: OrderedDict[_Key, _Block] = OrderedDict()

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self._blocks) * self._block_bytes

    def peek(self, prompt: Sequence[int]) -> list[Any]:
        """The states that `recall` would restore."""
        return [self._blocks[key].state for key in self._known(prompt, len(prompt) - 1)]

    def recall(self, slot: Slot, prompt: Sequence[int]) -> int:
        """Give an empty sequence as much of its prompt as is known. Returns how many tokens that is."""
        path = list(self._known(prompt, len(prompt) - 1))  # the last token is fed for its logits
        if path:
            self._touch(path)
            self._decoder.restore(slot, [self._blocks[key].state for key in path])
        return len(path) * BLOCK_TOKENS

    def keep(self, slot: Slot, tokens: Sequence[int], count: int) -> None:
        """Take in the whole blocks among the first `count` tokens, which the slot has seen."""
        path = list(self._known(tokens, count))
        self._touch(path)
        for stop in range((len(path) + 1) * BLOCK_TOKENS, count + 1, BLOCK_TOKENS):
            while self.size + self._block_bytes > self._max_bytes:
                if len(self._blocks) == len(path):  # this sequence alone fills it, and its start is worth the most
                    return self._touch(path)
                self.evict()
            block = _Block(self._decoder.read(slot, stop - BLOCK_TOKENS, stop))
            if block.state is None:
                break
            if block.state.nbytes > self._max_bytes:
                return self._decoder.discard(block.state)
            path.append((self._blocks[path[-1]] if path else None, tuple(tokens[stop - BLOCK_TOKENS : stop])))
            self._blocks[path[-1]] = block
        return self._touch(path)

    def evict(self) -> bool:
        """Give up one block, if there is any."""
        if not self._blocks:
            return False
        self._decoder.discard(self._blocks.popitem(last=False)[1].state)
        return True

    def clear(self) -> None:
        """Forget every block, for a decoder that is about to be reset."""
        self._blocks.clear()

    @property
    def _block_bytes(self) -> int:
        return int(next(iter(self._blocks.values())).state.nbytes) if self._blocks else 0

    def _known(self, tokens: Sequence[int], count: int) -> Iterator[_Key]:
        block = None
        for stop in range(BLOCK_TOKENS, count + 1, BLOCK_TOKENS):
            key = block, tuple(tokens[stop - BLOCK_TOKENS : stop])
            if (block := self._blocks.get(key)) is None:
                return
            yield key

    def _touch(self, path: Sequence[_Key]) -> None:
        """A block counts as newer than those that follow it, so it outlasts them."""
        for key in reversed(path):
            self._blocks.move_to_end(key)
