"""What the hubs share: parallel downloads, the notes kept beside them, and the wording of failures."""

import errno
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from modelyard.errors import HubError, StorageError
from modelyard.files import staged_file
from modelyard.hub.repository import Repository, list_files

CHECK_TIMEOUT = 3.0  # seconds that a cached model waits to hear whether it is up to date
PARALLEL_DOWNLOADS = 8
_NOT_WEIGHTS = (".json", ".txt", ".model", ".jinja", ".md")
_STORAGE_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR}


class RemoteRepository(Repository):
    """A model on a hub, kept in the cache of the hub's own client so that other tools share the files."""

    hub: str
    cache_variable: str
    authority_variable: str
    wrong_answers: tuple[type[Exception], ...]  # what its client raises for an answer that is not the hub's
    repo_id: str

    def _open(self, offline: HubError | None) -> None:
        """Replace the cached `files` by the hub's list. If there is none to be had, the cached ones must do."""
        try:
            if offline:
                raise offline
            self.files = self._list_files()
        except Exception as error:  # the clients' errors and their HTTP libraries' have no common base
            if not self.files and isinstance(error, HubError):
                raise
            self.listing_error = error if isinstance(error, HubError) else self._explain(error)
            if not self.files:
                raise self.listing_error from error

    def fetch(self, names: Iterable[str]) -> None:
        missing = sorted(name for name in self.files.intersection(names) if not self._has(name))
        if not missing:
            return
        # Not ThreadPoolExecutor, whose threads are joined at exit: Ctrl-C would wait for gigabytes.
        from multiprocessing.pool import ThreadPool

        try:
            with ThreadPool(PARALLEL_DOWNLOADS) as pool:
                pool.map(self._download, missing, chunksize=1)
        except Exception as error:  # the clients' errors, their HTTP libraries' and the disk's have no common base
            raise self._storage_error(error) or self._explain(error) from error

    def _has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def _has_weights(self) -> bool:
        """Whether the cache may hold a whole model, so that it is not worth waiting for the hub."""
        return any(not name.endswith(_NOT_WEIGHTS) for name in self.files)

    @abstractmethod
    def _list_files(self) -> frozenset[str]:
        """Ask the hub."""

    @abstractmethod
    def _download(self, name: str) -> None:
        """Put one file in `folder`, showing progress."""

    @abstractmethod
    def _explain(self, error: BaseException) -> HubError:
        """Word a failure of the hub's client."""

    def _cached_files(self) -> frozenset[str]:
        return list_files(self.folder, depth=32)  # a cache holds only what was asked for, however deep

    def _storage_error(self, error: BaseException | None) -> StorageError | None:
        if error is None:
            return None
        if isinstance(error, OSError) and error.errno in _STORAGE_FAULTS:
            return StorageError(
                f"Cannot store {self.repo_id} in {self.folder}: {error.strerror}. "
                f"Make room there, or set {self.cache_variable} to another folder."
            )
        return self._storage_error(error.__cause__)

    def _not_cached(self, revision: str, switches: str) -> HubError:
        return HubError(
            f"{self.repo_id} at {revision!r} is {'only partly' if self.files else 'not'} in the {self.hub} cache, "
            f"and downloads are off. Load it once without {switches}, or give a folder."
        )

    def _failure(self, endpoint: str, error: BaseException, status: int | None) -> HubError:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return HubError(
            f"Cannot download {self.repo_id} from {self.hub} at {endpoint}, and the cache lacks it. "
            f"{self._cause(error, status)}, or give a folder. The failure was: {reason}"
        )

    def _cause(self, error: BaseException, status: int | None) -> str:
        """What went wrong, and what to do about it."""
        if status == 429:
            return "The hub limits the rate of your requests (HTTP 429): log in, try later"
        if status == 407 or "Proxy" in type(error).__name__ or "ProxyError" in str(error):
            return "Your proxy refused, or cannot be reached: check HTTPS_PROXY"
        if status is not None and status >= 500:
            return f"The hub is busy or down (HTTP {status}): try later"
        if status is not None:
            return f"The hub refused the request (HTTP {status}): see the model's page and your account there"
        if type(error).__name__ == "JSONDecodeError" or isinstance(error, self.wrong_answers):  # json's or simplejson's
            return "The answer is damaged, or comes from a proxy or a network's login page: check those and try again"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return f"Its TLS certificate is not trusted: name your network's authority in {self.authority_variable}"
        return "Check the network and try again"


def read_note(path: Path) -> str:
    """A small file of the cache's bookkeeping. One that cannot be read is empty, and is written afresh."""
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError):
        return ""


def write_note(path: Path, text: str) -> None:
    """Replace a note in one step. A read-only cache, as in a container image, works without its notes."""
    if read_note(path) != text:
        with suppress(StorageError), staged_file(path) as staging:
            staging.write_text(text, encoding="utf-8")
