"""Models on Hugging Face, in huggingface_hub's cache."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    ModelInfo,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import http_backoff  # type: ignore[attr-defined]

from modelyard.errors import HubError
from modelyard.hub.remote import CHECK_TIMEOUT, RemoteRepository, read_note, write_note
from modelyard.hub.repository import Header, Tensor, stays_inside

LISTING_TIMEOUT = 30.0


class HuggingFaceRepository(RemoteRepository):
    hub = "Hugging Face"
    cache_variable = "HF_HOME"
    authority_variable = "SSL_CERT_FILE"
    wrong_answers = (errors.FileMetadataError,)
    revision: str

    def __init__(self, repo_id: str, revision: str | None, *, local_files_only: bool) -> None:
        self.repo_id = repo_id
        # A bare id would open something else if bare ids go to the other hub, or if a folder has that name.
        self.source = f"hf://{repo_id}" if os.environ.get("MODELYARD_HUB") or Path(repo_id).exists() else repo_id
        self._wanted = self.revision = revision or "main"
        self._cached_commit = None
        self.files = frozenset()
        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            cached = snapshot_download(repo_id, revision=self._wanted, allow_patterns=[], local_files_only=True)
            self._select(Path(cached).name)
            self._cached_commit, self.files = self.revision, self._cached_files()
        offline = local_files_only or constants.HF_HUB_OFFLINE
        self._open(self._not_cached(self._wanted, "local_files_only and HF_HUB_OFFLINE") if offline else None)

    def fetch(self, names: Iterable[str]) -> None:
        super().fetch(names)
        # Offline, a branch finds its commit only if the client has once been asked for a file by the branch's name.
        if self.revision not in (self._wanted, self._cached_commit) and (present := self._cached_files()):
            with suppress(Exception):  # the files are here, whatever becomes of this request
                hf_hub_download(self.repo_id, min(present), revision=self._wanted)
            self._cached_commit = self.revision

    def size(self, name: str) -> int:
        if self.has_fetched(name):
            return super().size(name)
        try:
            return get_hf_file_metadata(hf_hub_url(self.repo_id, name, revision=self.revision)).size or 0
        except Exception as error:  # the client's errors and its HTTP library's have no common base
            raise self._explain(error) from error

    def header(self, name: str) -> Header | None:
        if self.has_fetched(name) or not name.endswith(".safetensors"):
            return super().header(name)
        try:
            listed = HfApi().parse_safetensors_file_metadata(self.repo_id, name, revision=self.revision).tensors
        except Exception as error:
            raise self._explain(error) from error
        return {key: Tensor.of(each.dtype, each.shape) for key, each in listed.items()}

    def _select(self, commit: str) -> None:
        storage = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.repo_id, repo_type="model")).absolute()
        self.revision, self.folder = commit, storage / "snapshots" / commit
        self._listing = storage / ".modelyard" / f"{commit}.txt"

    def _list_files(self) -> frozenset[str]:
        if self._cached_commit == self._wanted and (known := read_note(self._listing)):  # a commit never changes
            return frozenset(known.splitlines())
        info = self._model_info()
        if not info.sha or not REGEX_COMMIT_HASH.fullmatch(info.sha):
            raise HubError(f"{constants.ENDPOINT} named no commit for {self.repo_id}. Check HF_ENDPOINT.")
        self._select(info.sha)
        files = frozenset(filter(stays_inside, (sibling.rfilename for sibling in info.siblings or [])))
        write_note(self._listing, "\n".join(sorted(files)))
        return files

    def _model_info(self, *, may_wait: bool = True) -> ModelInfo:
        timeout = CHECK_TIMEOUT if self._has_weights() else LISTING_TIMEOUT
        try:
            return HfApi().model_info(self.repo_id, revision=self._wanted, expand=["sha", "siblings"], timeout=timeout)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 429 or self._has_weights() or not may_wait:
                raise
            asked = error.response.request
        # model_info makes one attempt. This waits for as long as the hub's headers say.
        http_backoff("GET", str(asked.url), headers=asked.headers, timeout=timeout, retry_on_status_codes=429)
        return self._model_info(may_wait=False)

    def _download(self, name: str) -> None:
        hf_hub_download(self.repo_id, name, revision=self.revision)

    def _explain(self, error: BaseException) -> HubError:
        if isinstance(error, errors.LocalEntryNotFoundError):  # a download reports most failures as this
            error = error.__cause__ or error
        response = error.response if isinstance(error, errors.HfHubHTTPError) else None
        status = response.status_code if response is not None else None
        page = f"{constants.ENDPOINT}/{self.repo_id}"
        log_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return HubError(f"{self.repo_id} is gated. Ask for access at {page}, then {log_in}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return HubError(f"{self.repo_id} has no revision {self._wanted!r}. Its branches and tags are at {page}.")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return HubError(
                f"Hugging Face has no model {self.repo_id}. Check the spelling; if it is private, {log_in}."
            )
        if isinstance(error, errors.DisabledRepoError):
            return HubError(f"{self.repo_id} has been disabled on the hub. See {page}.")
        if response is not None and status == 401 and "Authorization" in response.request.headers:
            return HubError(f"Hugging Face rejects your token (HTTP 401). It may have expired: {log_in}.")
        if status == 403:
            return HubError(
                f"Access to {self.repo_id} is denied (HTTP 403). If it is gated, ask for access at {page}. "
                f"Then {log_in}, with a token that may read gated models."
            )
        if status in (401, 404):
            # Mirrors send the status without the header that tells the cases above apart.
            return HubError(
                f"{constants.ENDPOINT} does not serve {self.repo_id} at {self._wanted!r} (HTTP {status}). "
                f"Check the spelling; if it is private or gated, {log_in}."
            )
        return self._failure(constants.ENDPOINT, error, status)
