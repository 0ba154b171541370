"""What every source of model files looks like to the rest of modelyard."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from modelyard.errors import HubError


class Repository(ABC):
    """A model's files: what there is, and a local folder that holds those that have been fetched."""

    source: str
    """The name that opens it again: a Hugging Face id, an `hf://` or `modelscope://` id, or an absolute path."""

    revision: str | None
    """What opens this very version again: the commit, or on ModelScope the branch or tag. None for a folder."""

    folder: Path
    files: frozenset[str]
    """Relative paths with forward slashes. Offline, only those that are already in `folder`."""

    graph: str | None = None
    """The ONNX file among `files` that `source` names, where it names one."""

    listing_error: HubError | None = None
    """Why `files` has only the cached files, if so. Raise this where a file that the model needs is missing."""

    def notice(self, names: Iterable[str]) -> None:
        """Add those of these files that are in `folder` to `files`, since a folder's listing goes only so deep."""
        self.files |= {name for name in names if stays_inside(name) and os.path.isfile(self.folder / name)}  # noqa: PTH113

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> None:
        """Make these files present in `folder`. Names that are not in `files` are passed over."""


def stays_inside(name: str) -> bool:
    """Whether `folder / name` lies below `folder`, on every platform."""
    path = PureWindowsPath(name)  # which splits at both kinds of slash, and knows drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts
