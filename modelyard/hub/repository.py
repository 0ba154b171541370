"""What every source of model files looks like to the rest of modelyard, and the sources on this machine."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from modelyard.errors import HubError, ModelError

# No checkpoint nests deeper, and a training run's folder may hold a whole data set beside the model.
MAX_DEPTH = 2
_MAX_HEADER = 100_000_000  # bytes, as in safetensors itself


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    width: int  # of a number, in bytes

    @classmethod
    def of(cls, dtype: str, shape: Iterable[int]) -> "Tensor":
        """`dtype` is safetensors' name for it, such as BF16."""
        return cls(tuple(map(int, shape)), {"16": 2, "32": 4, "64": 8}.get(dtype[-2:], 1))


Header = dict[str, Tensor]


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

    @contextmanager
    def needing_files(self) -> Iterator[None]:
        """Where files are missing because the hub could not list them, say that first."""
        try:
            yield
        except ModelError as error:
            if self.listing_error and isinstance(error.__cause__, FileNotFoundError | None):
                raise HubError(f"{self.listing_error} The cached files are not enough: {error}") from error
            raise

    def notice(self, names: Iterable[str]) -> None:
        """Add those of these files that are in `folder` to `files`, since a folder's listing goes only so deep."""
        self.files |= {name for name in names if stays_inside(name) and os.path.isfile(self.folder / name)}

    def copy(self, names: Iterable[str], target: Path) -> None:
        """Copy those of these files that it has, and that `target` lacks."""
        for name in self.files.intersection(names):
            if not (target / name).exists():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / name, target / name)

    def has_fetched(self, name: str) -> bool:
        return (self.folder / name).exists()

    def size(self, name: str) -> int:
        """In bytes. The file need not have been fetched."""
        return (self.folder / name).stat().st_size

    def header(self, name: str) -> Header | None:
        """The tensors of a safetensors file, or None where finding them would take the whole file."""
        if not (name.endswith(".safetensors") and self.has_fetched(name)):
            return None
        try:
            with (self.folder / name).open("rb") as file:
                listed = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER)))
            return {key: Tensor.of(each["dtype"], each["shape"]) for key, each in listed.items() if key[:2] != "__"}
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelError(f"{self.folder / name} is damaged or incomplete. Download or save it again.") from error

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> None:
        """Make these files present in `folder`. Names that are not in `files` are passed over."""


def stays_inside(name: str) -> bool:
    """Whether `folder / name` lies below `folder`, on every platform."""
    path = PureWindowsPath(name)  # which splits at both kinds of slash, and knows drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts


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
