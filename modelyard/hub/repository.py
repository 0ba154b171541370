"""What every source of model files looks like to the rest of modelyard."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path


class Repository(ABC):
    """A model's files: what there is, and a local folder that holds those that have been fetched."""

    source: str
    """The name that opens it again: a hub id, a `modelscope://` id, or an absolute path."""

    revision: str | None
    """What opens this very version again: the commit, where the hub tells it. None for a folder."""

    folder: Path
    files: frozenset[str]
    """Relative paths with forward slashes. Offline, only those that are already in `folder`."""

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> None:
        """Make these files present in `folder`. Names that are not in `files` are passed over."""
