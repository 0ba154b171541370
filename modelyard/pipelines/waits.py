"""How a call waits for an engine without needing a thread: it is a generator, and yields a `Wait`."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from modelyard.generation import Engine


@dataclass(frozen=True)
class Wait:
    """Asks to be resumed once `ready()` is true, which takes steps of the engine."""

    engine: Engine
    ready: Callable[[], object]
    brief: bool = False
    """Whether what follows may run between two steps: it is quick, and yields one value at most before it waits."""


def waiting(moves: Generator[Any]) -> Generator[Any]:
    """The other values of a generator, whose waits are done in the reader's own thread."""
    with contextlib.closing(moves):
        for move in moves:
            if isinstance(move, Wait):
                move.engine.wait(move.ready)
            else:
                yield move
