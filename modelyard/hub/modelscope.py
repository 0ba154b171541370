"""Models on ModelScope, in modelscope-hub's cache."""

from contextlib import suppress
from pathlib import Path

from modelscope_hub import HubApi, HubConfig, errors
from modelscope_hub.api import OpenAPIClient

from modelyard.errors import HubError
from modelyard.hub.remote import CHECK_TIMEOUT, RemoteRepository, read_note, write_note
from modelyard.hub.repository import stays_inside

_UNFINISHED = (".incomplete", ".parallel_tmp")  # the client downloads beside the file's final place


class ModelScopeRepository(RemoteRepository):
    """The listing names no commit, so a branch has one folder, whose files are replaced when their hashes change."""

    hub = "ModelScope"
    cache_variable = "MODELSCOPE_CACHE"
    authority_variable = "REQUESTS_CA_BUNDLE"
    wrong_answers = (errors.FileIntegrityError,)
    revision: str

    def __init__(self, repo_id: str, revision: str | None, *, local_files_only: bool) -> None:
        if "/" not in repo_id:
            raise HubError(f"{repo_id!r} is not a ModelScope id, which has the form owner/name.")
        self.repo_id = repo_id
        self.source = f"modelscope://{repo_id}"
        self.revision = revision or "master"
        self._config = HubConfig()
        self._api = HubApi(self._config)
        try:
            self.folder = self._api.download_repo(repo_id, "model", revision=self.revision, local_files_only=True)
        except errors.CacheNotFound as error:
            self.folder = Path(error.cache_dir)
        self.files = frozenset(name for name in self._cached_files() if not name.endswith(_UNFINISHED))
        self._hashes: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._open(self._not_cached(self.revision, "local_files_only") if local_files_only else None)

    def size(self, name: str) -> int:
        return self._sizes[name] if name in self._sizes else super().size(name)

    def _list_files(self) -> frozenset[str]:
        if self._has_weights():  # a listing retries for many seconds, so first see whether the hub answers at all
            with suppress(errors.NotExistError, errors.AuthenticationError, errors.PermissionDeniedError):
                OpenAPIClient(self._config, timeout=CHECK_TIMEOUT, max_retries=0).get_model(*self.repo_id.split("/"))
        listed = self._api.list_repo_files(self.repo_id, "model", revision=self.revision)
        self._hashes = {file.path: file.sha256 for file in listed if file.type != "tree" and stays_inside(file.path)}
        self._sizes = {file.path: file.size for file in listed}
        if not self._hashes:
            raise self._not_found()
        return frozenset(self._hashes)

    def _note(self, name: str) -> tuple[Path, str]:
        """A note that the file, as it is now, has the hub's hash. It saves hashing the weights at every start."""
        changed = (self.folder / name).stat().st_mtime_ns
        return self.folder / ".modelyard" / f"{name}.sha256", f"{self._hashes.get(name)} {changed}"

    def _has(self, name: str) -> bool:
        if not super()._has(name):
            return False
        path, text = self._note(name)
        return not self._hashes.get(name) or read_note(path) == text

    def _download(self, name: str) -> None:
        expected = self._hashes.get(name)
        self._api.download_file(
            self.repo_id, "model", name, revision=self.revision, local_dir=self.folder, expected_sha256=expected
        )
        write_note(*self._note(name))

    def _explain(self, error: BaseException) -> HubError:
        if isinstance(error, errors.NotExistError):
            return self._not_found()
        if isinstance(error, errors.AuthenticationError) and self._config.token:
            return HubError("ModelScope rejects your token (HTTP 401). It may have expired: set MODELSCOPE_API_TOKEN.")
        if isinstance(error, errors.AuthenticationError | errors.PermissionDeniedError):
            return HubError(
                f"{self.repo_id} is private or gated. Ask for access at {self._config.endpoint}/models/"
                f"{self.repo_id}, then set MODELSCOPE_API_TOKEN."
            )
        return self._failure(self._config.endpoint, error, getattr(error, "status_code", None))

    def _not_found(self) -> HubError:
        if self.revision == "master":
            return HubError(
                f"ModelScope has no model {self.repo_id}. Check the spelling; if it is private, set "
                "MODELSCOPE_API_TOKEN."
            )
        return HubError(f"ModelScope has no revision {self.revision!r} of {self.repo_id}. Check both names.")
