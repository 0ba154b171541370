import subprocess
import sys
import time

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from modelyard.errors import HubError
from modelyard.hub import open_repository
from tests.hub.servers import Hub, Reply, commit_of

FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


@pytest.fixture
def hub(huggingface: Hub) -> Hub:
    huggingface.publish("acme/tiny", FILES)
    return huggingface


@pytest.mark.parametrize(("revision", "requests"), [(None, 1), (commit_of(FILES), 0)])
def test_a_cached_model_opens_with_one_request_at_most(hub: Hub, revision: str | None, requests: int) -> None:
    open_repository("acme/tiny").fetch(FILES)
    hub.requests.clear()
    program = f"""
import sys
from modelyard.hub import open_repository
open_repository("acme/tiny", revision={revision!r}).fetch({list(FILES)})
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert len(hub.requests) == requests
    assert "modelscope_hub" not in modules


def test_the_check_of_a_private_model_carries_the_token(hub: Hub, monkeypatch: pytest.MonkeyPatch) -> None:
    open_repository("acme/tiny").fetch(FILES)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    open_repository("acme/tiny")
    assert hub.requests[-1].headers["Authorization"] == "Bearer made-up"


def test_a_pinned_commit_outlives_its_branch(hub: Hub) -> None:
    pinned = open_repository("acme/tiny").revision
    hub.publish("acme/tiny", {"config.json": b"new"})
    repository = open_repository("acme/tiny", revision=pinned)
    repository.fetch(FILES)
    assert pinned == commit_of(FILES)
    assert (repository.folder / "config.json").read_bytes() == b"{}"


def test_what_transformers_cached_opens_with_no_network(hub: Hub) -> None:
    hf_hub_download("acme/tiny", "config.json")
    hub.stop()
    repository = open_repository("acme/tiny")
    assert (repository.revision, repository.files) == (commit_of(FILES), {"config.json"})


def test_the_cache_stays_usable_by_other_tools(hub: Hub) -> None:
    repository = open_repository("acme/tiny")
    repository.fetch(FILES)
    assert hf_hub_download("acme/tiny", "config.json", local_files_only=True) == str(repository.folder / "config.json")
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_offline_mode_asks_nothing(hub: Hub, monkeypatch: pytest.MonkeyPatch) -> None:
    open_repository("acme/tiny").fetch(["config.json"])
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_repository("acme/tiny").files == {"config.json"}
    assert not hub.requests


def test_a_mirror_that_gives_a_bare_status_is_not_blamed_on_the_network(hub: Hub) -> None:
    hub.override = lambda: Reply(404)
    with pytest.raises(HubError, match=r"does not serve acme/tiny .*HTTP 404"):
        open_repository("acme/tiny")


def test_a_download_that_is_denied_says_how_to_get_access(hub: Hub) -> None:
    repository = open_repository("acme/tiny")
    hub.override = lambda: Reply(403)
    with pytest.raises(HubError, match=r"denied \(HTTP 403\).*ask for access at .*HF_TOKEN"):
        repository.fetch(FILES)


def test_a_rate_limit_is_waited_out_unless_the_weights_are_cached(hub: Hub) -> None:
    open_repository("acme/tiny").fetch(["config.json"])
    lifted = time.monotonic() + 1.5
    limited = Reply(429, headers={"Retry-After": "1"})
    hub.override = lambda: limited if time.monotonic() < lifted else hub.answer(hub.requests[-1])
    repository = open_repository("acme/tiny")
    assert repository.files == set(FILES)

    repository.fetch(FILES)
    hub.override = lambda: limited
    hub.requests.clear()
    assert open_repository("acme/tiny").files == set(FILES)
    assert len(hub.requests) == 1


def test_a_branch_opens_offline_though_its_files_came_by_commit(hub: Hub) -> None:
    open_repository("acme/tiny", revision=commit_of(FILES)).fetch(FILES)
    open_repository("acme/tiny").fetch(FILES)
    assert open_repository("acme/tiny", local_files_only=True).files == set(FILES)


@pytest.mark.real
def test_gpt2() -> None:
    repository = open_repository("openai-community/gpt2")
    repository.fetch(["config.json"])
    assert "model.safetensors" in repository.files
    assert '"model_type": "gpt2"' in (repository.folder / "config.json").read_text()
    assert open_repository("openai-community/gpt2", local_files_only=True).revision == repository.revision
