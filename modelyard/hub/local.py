"""A model in a folder on this machine."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from modelyard.hub.repository import Repository

# No checkpoint nests deeper, and a training run's folder may hold a whole data set beside the model.
MAX_DEPTH = 2


class LocalFolder(Repository):
    """A folder, used where it lies."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path).expanduser().resolve()
        self.source = str(self.folder)
        self.revision = None

    @cached_property
    def files(self) -> frozenset[str]:  # type: ignore[override]
        return list_files(self.folder)

    def fetch(self, names: Iterable[str]) -> None:
        """Every file is here already."""


class LocalGraph(LocalFolder):
    """An ONNX file. Its folder may be anyone's, so only the files right beside it are listed."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent)  # the file itself may be a link into a hub's cache, away from its weights
        self.graph = path.name
        self.source = str(self.folder / path.name)
        self.files = list_files(self.folder, depth=0) | {path.name}


def list_files(folder: Path, depth: int = MAX_DEPTH) -> frozenset[str]:
    """The files in `folder` and `depth` levels of folders below it, leaving out hidden folders and dead links."""
    found: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        relative = Path(parent).relative_to(folder)
        folders[:] = [name for name in folders if len(relative.parts) < depth and not name.startswith(".")]
        found.update((relative / name).as_posix() for name in names if Path(parent, name).exists())
    return frozenset(found)
