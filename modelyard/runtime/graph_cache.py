"""Built graphs on disk. An entry is written aside under a lock and renamed into place, so it is whole or absent."""

import contextlib
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from modelyard.errors import ModelError, StorageError, os_errors_as
from modelyard.files import STAGING_SUFFIX, read_settings, staged_folder, write_json

_MANIFEST = "manifest.json"
_ADVICE = "Make room there, or set MODELYARD_CACHE to another folder."
_Opened = TypeVar("_Opened")


class GraphKey(NamedTuple):
    """`folder` to `device` name a slot, which holds one entry. A new `fingerprint` replaces that entry."""

    source: str  # only a label
    folder: str
    graph: str
    precision: str
    device: str
    fingerprint: str


class CacheEntry(NamedTuple):
    path: Path
    source: str
    graph: str
    precision: str
    device: str
    size: int
    built: float


def root() -> Path:
    if chosen := os.environ.get("MODELYARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelyard"


def load(key: GraphKey, build: Callable[[Path], None], open_folder: Callable[[Path], _Opened]) -> _Opened:
    """Open the entry's folder, after having `build` fill it if it is absent, out of date or damaged."""
    slot = _digest(key[1:-1])
    folder = _graphs() / f"{slot}-{_digest(key.fingerprint)}"
    with contextlib.suppress(ModelError):
        return open_folder(_verified(folder))
    with _locked(slot):
        with contextlib.suppress(ModelError):  # another process may have built it while this one waited
            return open_folder(_verified(folder))
        for outdated in [*_graphs().glob(f"{slot}-*"), *_graphs().glob(f".{slot}-*")]:
            shutil.rmtree(outdated, ignore_errors=True)
        with staged_folder(folder, _ADVICE) as staging:
            build(staging)
            write_json(staging / _MANIFEST, {**key._asdict(), "files": _checksums(staging)})
        return open_folder(folder)


@contextlib.contextmanager
def scratch(purpose: str) -> Iterator[Path]:
    """A folder for large files that are needed only inside the block. If the process is killed, `sweep` finds it."""
    folder = _graphs() / f".{_digest(purpose)}-scratch{STAGING_SUFFIX}"
    with _locked(_digest(purpose)):
        shutil.rmtree(folder, ignore_errors=True)
        try:
            with os_errors_as(StorageError, f"Cannot write to the graph cache {root()}", _ADVICE):
                folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def entries() -> list[CacheEntry]:
    found = []
    for folder in sorted(_graphs().glob("[!.]*-*")):
        with contextlib.suppress(OSError):
            labels: dict[str, Any] = {}
            with contextlib.suppress(ModelError):
                labels = read_settings(folder / _MANIFEST)
            source, graph, precision, device = (labels.get(k, "?") for k in ("source", "graph", "precision", "device"))
            size = sum(file.stat().st_size for file in folder.iterdir())
            found.append(CacheEntry(folder, source, graph, precision, device, size, folder.stat().st_mtime))
    return found


def remove(entry: CacheEntry) -> None:
    with _locked(entry.path.name.partition("-")[0]):
        shutil.rmtree(entry.path, ignore_errors=True)


def sweep() -> None:
    """Delete what killed builds left behind. A build that is under way holds its lock, and is waited for."""
    for staging in list(_graphs().glob(f".*{STAGING_SUFFIX}")):
        with _locked(staging.name[1:].partition("-")[0]):
            shutil.rmtree(staging, ignore_errors=True)


def _graphs() -> Path:
    return root() / "graphs"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _locked(slot: str) -> Iterator[None]:
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with os_errors_as(StorageError, f"Cannot write to the graph cache {root()}", _ADVICE):
            _graphs().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(_graphs() / f"{slot}.lock"))
        yield


def _checksums(folder: Path) -> dict[str, list[int]]:
    """Each file's size, and the CRC of its two ends: reading all the weights would double the time of a start."""
    end = 1 << 20
    sums = {}
    for path in folder.iterdir():
        if path.name != _MANIFEST:
            size = path.stat().st_size
            with path.open("rb") as file:
                head = file.read(end)
                file.seek(max(size - end, 0))
                sums[path.name] = [size, zlib.crc32(file.read(), zlib.crc32(head))]
    return sums


def _verified(folder: Path) -> Path:
    with contextlib.suppress(OSError):
        if read_settings(folder / _MANIFEST).get("files") == _checksums(folder):
            return folder
    raise ModelError(f"{folder} is damaged.")
