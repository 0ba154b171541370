"""What an engine tells about itself, for metrics."""

from typing import NamedTuple, Protocol

from modelyard.generation.request import Request


class Watcher(Protocol):
    """It is called within a step, so it must be quick."""

    def started(self, request: Request) -> None:
        """The request has joined the batch, or has joined it again after it was set back."""

    def advanced(self, request: Request) -> None:
        """It has one more token in each of its sequences."""


class CacheUse(NamedTuple):
    """The attention cache, in bytes."""

    budget: int = 0
    used: int = 0
    prefixes: int = 0
