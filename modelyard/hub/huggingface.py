"""Models on Hugging Face, in huggingface_hub's cache.

huggingface_hub's client takes half a second to import, so a cached model is opened with its `constants` alone.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from modelyard.errors import HubError
from modelyard.hub.remote import CHECK_TIMEOUT, RemoteRepository, read_note, write_note
from modelyard.hub.repository import stays_inside

LISTING_TIMEOUT = 30.0
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HuggingFaceRepository(RemoteRepository):
    hub = "Hugging Face"
    cache_variable = "HF_HOME"
    revision: str

    def __init__(self, repo_id: str, revision: str | None, *, local_files_only: bool) -> None:
        self.repo_id = repo_id
        # A bare id would open something else if bare ids go to the other hub, or if a folder has that name.
        self.source = f"hf://{repo_id}" if os.environ.get("MODELYARD_HUB") or Path(repo_id).exists() else repo_id
        self._wanted = revision or "main"
        self._storage = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")])).absolute()
        self._pinned = bool(_COMMIT.fullmatch(self._wanted))
        self._select(self._wanted if self._pinned else read_note(self._ref).strip() or "unknown")

        if local_files_only or constants.HF_HUB_OFFLINE:
            self.files = self._cached_files()
            if not self.files:
                raise self._not_cached(self._wanted, "local_files_only and HF_HUB_OFFLINE")
        else:
            self.files = self._known_files() or self._list_files()

    def fetch(self, names: Iterable[str]) -> None:
        super().fetch(names)
        # Files are downloaded by commit, for which the client writes no ref. Offline, the ref finds the commit.
        if not self._pinned and self.folder.exists():
            write_note(self._ref, self.revision)

    def _select(self, commit: str) -> None:
        self.revision = commit
        self.folder = self._storage / "snapshots" / commit

    @property
    def _ref(self) -> Path:
        return self._storage / "refs" / self._wanted

    @property
    def _listing(self) -> Path:
        return self._storage / ".modelyard" / f"{self.revision}.txt"

    def _known_files(self) -> frozenset[str]:
        """The files as an earlier load listed them, or none if the hub must be asked in full."""
        files = frozenset(read_note(self._listing).splitlines())
        if not files or self._pinned:
            return files
        try:
            return files if _latest_commit(self.repo_id, self._wanted) == self.revision else frozenset()
        except OSError:
            return self._cached_files()

    def _list_files(self) -> frozenset[str]:
        from huggingface_hub import HfApi

        cached = self._cached_files()
        timeout = CHECK_TIMEOUT if cached else LISTING_TIMEOUT
        try:
            info = HfApi().model_info(self.repo_id, revision=self._wanted, expand=["sha", "siblings"], timeout=timeout)
        except Exception as error:  # huggingface_hub 1 and 2 raise the errors of different HTTP libraries
            if cached:
                return cached
            raise self._explain(error) from error
        if not info.sha or not _COMMIT.fullmatch(info.sha):
            raise HubError(f"{constants.ENDPOINT} named no commit for {self.repo_id}. Check HF_ENDPOINT.")
        self._select(info.sha)
        files = frozenset(filter(stays_inside, (sibling.rfilename for sibling in info.siblings or [])))
        write_note(self._listing, "\n".join(sorted(files)))
        return files

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        hf_hub_download(self.repo_id, name, revision=self.revision)

    def _explain(self, error: Exception) -> HubError:
        from huggingface_hub import errors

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
        if isinstance(error, errors.HfHubHTTPError) and (status := error.response.status_code) in (401, 403, 404):
            # Mirrors send the status without the header that tells the cases above apart.
            return HubError(
                f"{constants.ENDPOINT} does not serve {self.repo_id} at {self._wanted!r} (HTTP {status}). "
                f"Check the spelling; if it is private or gated, {log_in}."
            )
        return self._unreachable(constants.ENDPOINT, error)


def _latest_commit(repo_id: str, revision: str) -> str | None:
    """The commit that a branch or tag names now, or None if the answer is anything else. OSError: no answer."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    request = Request(f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{quote(revision, safe='')}?expand=sha")
    token = (os.environ.get("HF_TOKEN") or read_note(Path(constants.HF_TOKEN_PATH))).strip()
    if token and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urlopen(request, timeout=CHECK_TIMEOUT) as response:
            return str(json.load(response)["sha"])
    except (HTTPError, HTTPException, ValueError, LookupError, TypeError):
        return None
