"""What passes between a rank and its parent, over a private connection."""

import pickle
import traceback
from typing import Any, NamedTuple, Self

from modelyard import errors


class Fault(NamedTuple):
    """An exception in a rank. It travels as text, since not every exception survives a pickle."""

    kind: type[errors.ModelyardError] | None  # None for an exception that is not modelyard's
    message: str
    trace: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        ours = (base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        kind = next(ours, None) if isinstance(error, errors.ModelyardError) else None
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        return cls(kind, message, "".join(traceback.format_exception(error)))

    def error(self, rank: int, *, shared: bool) -> errors.ModelyardError:
        """A mistake that all the ranks `shared` is the user's, and reads as it would in one process."""
        message = self.message if self.kind and shared else f"Rank {rank} failed: {self.message}"
        error = (self.kind or errors.ModelError)(message)
        error.__cause__ = RankTraceback(f"in rank {rank}\n{self.trace}")
        return error


class RankTraceback(Exception):
    """Shows a rank's traceback above its parent's."""


class Whereabouts(NamedTuple):
    """What a busy rank says when it is asked."""

    collectives: int  # how many it has entered
    place: str


def pack(value: Any) -> bytes:
    """For `Connection.send_bytes`. Its `send` has a pickler of its own, with which torch shares a tensor's memory."""
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
