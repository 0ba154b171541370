"""Models on ModelScope, in modelscope-hub's cache."""

from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from modelscope_hub import HubApi, HubConfig, errors

from modelyard.errors import HubError
from modelyard.hub.remote import CHECK_TIMEOUT, RemoteRepository, read_note, write_note
from modelyard.hub.repository import stays_inside

_UNFINISHED = (".incomplete", ".parallel_tmp")  # the client downloads beside the file's final place


class ModelScopeRepository(RemoteRepository):
    """The listing names no commit, so a branch has one folder, whose files are replaced when their hashes change."""

    hub = "ModelScope"
    cache_variable = "MODELSCOPE_CACHE"
    revision: str

    def __init__(self, repo_id: str, revision: str | None, *, local_files_only: bool) -> None:
        if "/" not in repo_id:
            raise HubError(f"{repo_id!r} is not a ModelScope id, which has the form owner/name.")
        config = HubConfig()
        self.repo_id = repo_id
        self.source = f"modelscope://{repo_id}"
        self.revision = revision or "master"
        self._api = HubApi(config)
        self._endpoint: str = config.endpoint
        self._storage = Path(config.cache_dir, "models", repo_id.replace("/", "--"))
        self.folder = self._storage / "snapshots" / self.revision
        self.files = frozenset(name for name in self._cached_files() if not name.endswith(_UNFINISHED))
        self._hashes: dict[str, str] = {}

        if local_files_only:
            if not self.files:
                raise self._not_cached(self.revision, "local_files_only")
        elif not self.files or _answers(self._endpoint):
            self._list_files()

    def _list_files(self) -> None:
        try:
            listed = self._api.list_repo_files(self.repo_id, "model", revision=self.revision)
        except (errors.HubError, OSError, ValueError) as error:
            if self.files:
                return
            raise self._explain(error) from error
        self._hashes = {file.path: file.sha256 for file in listed if file.type != "tree" and stays_inside(file.path)}
        self.files = frozenset(self._hashes)
        if not self.files:
            raise self._not_found()

    def _hash_note(self, name: str) -> Path:
        """Holds the hash that a file was checked against, which saves hashing the weights at every start."""
        return self._storage / ".modelyard" / self.revision / f"{name}.sha256"

    def _has(self, name: str) -> bool:
        expected = self._hashes.get(name)
        return super()._has(name) and (not expected or read_note(self._hash_note(name)) == expected)

    def _download(self, name: str) -> None:
        expected = self._hashes.get(name)
        self._api.download_file(
            self.repo_id, "model", name, revision=self.revision, local_dir=self.folder, expected_sha256=expected
        )
        write_note(self._hash_note(name), expected or "")

    def _explain(self, error: Exception) -> HubError:
        if isinstance(error, errors.NotExistError):
            return self._not_found()
        if isinstance(error, errors.AuthenticationError | errors.PermissionDeniedError):
            return HubError(
                f"{self.repo_id} is private or gated. Ask for access at {self._endpoint}/models/{self.repo_id}, "
                "then set MODELSCOPE_API_TOKEN."
            )
        return self._unreachable(self._endpoint, error)

    def _not_found(self) -> HubError:
        if self.revision == "master":
            return HubError(
                f"ModelScope has no model {self.repo_id}. Check the spelling; if it is private, set "
                "MODELSCOPE_API_TOKEN."
            )
        return HubError(f"ModelScope has no revision {self.revision!r} of {self.repo_id}. Check both names.")


def _answers(endpoint: str) -> bool:
    """Whether the hub can be reached. Its client retries for many seconds, too long for a cached model."""
    try:
        urlopen(Request(endpoint, method="HEAD"), timeout=CHECK_TIMEOUT).close()
    except HTTPError as error:
        return error.code < 500
    except (OSError, HTTPException):
        return False
    return True
