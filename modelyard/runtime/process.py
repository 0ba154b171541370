"""What happens to sessions when a process forks. The child inherits them, but none of their threads."""

import ctypes
import os
import weakref
from typing import Any

from modelyard.errors import PipelineError

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


class Owner:
    """Remembers the process that made something, so that using it after a fork is an error and not a hang."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def here(self) -> bool:
        return self._pid == os.getpid()

    def check(self) -> None:
        if not self.here:
            raise PipelineError(
                "This model was loaded before the process forked, and its threads stayed in the parent. "
                "Build the pipeline after the fork, as with build_pipeline(config=pipe.config)."
            )


def keep_after_fork(session: Any) -> None:
    """A session's destructor waits for its threads, so a child must never run it, not even at exit."""
    _sessions.add(session)


def _leak_sessions() -> None:
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions)
