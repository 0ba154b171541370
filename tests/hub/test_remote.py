"""What holds on both hubs."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from modelyard.errors import HubError, StorageError
from modelyard.hub import open_repository
from tests.hub.servers import Hub, Reply

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pooling/config.json": b"[]", "model.h5": b"unused"}
NEEDED = ["config.json", "model.safetensors", "pooling/config.json"]


@pytest.fixture
def cached(hub: Hub) -> str:
    source = hub.publish("acme/tiny", FILES)
    open_repository(source).fetch(NEEDED)
    hub.requests.clear()
    hub.downloads.clear()
    return source


def test_only_the_named_files_are_downloaded(hub: Hub) -> None:
    repository = open_repository(hub.publish("acme/tiny", FILES))
    assert repository.files == set(FILES)
    assert not hub.downloads

    repository.fetch([*NEEDED, "absent.json"])
    assert sorted(hub.downloads) == NEEDED
    assert [(repository.folder / name).read_bytes() for name in NEEDED] == [FILES[name] for name in NEEDED]


def test_files_are_downloaded_side_by_side(hub: Hub) -> None:
    together = threading.Barrier(len(NEEDED), timeout=10)
    hub.on_download = together.wait
    open_repository(hub.publish("acme/tiny", FILES)).fetch(NEEDED)
    assert not together.broken


def test_fetching_cached_files_is_silent_and_asks_nothing(
    hub: Hub, cached: str, capfd: pytest.CaptureFixture[str]
) -> None:
    capfd.readouterr()
    repository = open_repository(cached)
    hub.requests.clear()
    repository.fetch(NEEDED)
    assert repository.files == set(FILES)
    assert not hub.requests
    assert capfd.readouterr() == ("", "")


def test_a_branch_that_moved_is_followed(hub: Hub, cached: str) -> None:
    hub.publish("acme/tiny", {**FILES, "model.safetensors": b"WEIGHTS"})
    repository = open_repository(cached)
    repository.fetch(NEEDED)
    assert hub.downloads == ["model.safetensors"]
    assert (repository.folder / "model.safetensors").read_bytes() == b"WEIGHTS"
    assert open_repository(cached, local_files_only=True).folder == repository.folder


def test_source_and_revision_open_the_same_files(hub: Hub, cached: str) -> None:
    hub.publish("acme/tiny", {"config.json": b"old"}, "v1")
    first = open_repository(cached, revision="v1")
    first.fetch(["config.json"])
    again = open_repository(first.source, revision=first.revision, local_files_only=True)
    assert (again.folder / "config.json").read_bytes() == b"old"


def test_a_cached_model_opens_with_no_network(hub: Hub, cached: str) -> None:
    hub.stop()
    repository = open_repository(cached)
    repository.fetch(FILES)
    assert repository.files == set(NEEDED)


@pytest.mark.parametrize("reply", [Reply(503), Reply(200, b"<html>Log in to the hotel's network</html>")])
def test_a_cached_model_opens_when_the_hub_talks_nonsense(hub: Hub, cached: str, reply: Reply) -> None:
    hub.override = lambda: reply
    assert open_repository(cached).files == set(NEEDED)


def test_a_cached_model_does_not_wait_for_a_silent_hub(hub: Hub, cached: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(f"{type(open_repository(cached)).__module__}.CHECK_TIMEOUT", 0.1)
    hub.override = lambda: threading.Event().wait() or Reply(200)
    start = time.monotonic()
    assert open_repository(cached).files == set(NEEDED)
    assert time.monotonic() - start < 2


def test_a_partly_cached_model_keeps_the_reason_why_the_rest_is_missing(hub: Hub) -> None:
    source = hub.publish("acme/tiny", FILES)
    repository = open_repository(source)
    repository.fetch(["config.json"])
    assert repository.listing_error is None
    assert "downloads are off" in str(open_repository(source, local_files_only=True).listing_error)
    hub.override = lambda: Reply(503)
    assert "busy or down (HTTP 503)" in str(open_repository(source).listing_error)


def test_the_cache_of_an_older_modelscope_is_used(modelscope: Hub, tmp_path: Path) -> None:
    source = modelscope.publish("acme/tiny.v2", FILES)
    (folder := tmp_path / "modelscope/hub/models/acme/tiny___v2").mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(FILES["model.safetensors"])
    assert open_repository(source, local_files_only=True).files == {"model.safetensors"}
    open_repository(source).fetch(["config.json", "model.safetensors"])
    assert modelscope.downloads == ["config.json"]
    assert (folder / "config.json").exists()


def test_local_files_only_asks_nothing(hub: Hub, cached: str) -> None:
    assert open_repository(cached, local_files_only=True).files == set(NEEDED)
    with pytest.raises(HubError, match="downloads are off"):
        open_repository(f"{cached}-other", local_files_only=True)
    assert not hub.requests


def test_an_unknown_id_is_named(hub: Hub) -> None:
    with pytest.raises(HubError, match=r"has no model acme/nothing\. Check the spelling"):
        open_repository(f"{hub.scheme}://acme/nothing")


def test_an_unknown_revision_is_named(hub: Hub, cached: str) -> None:
    with pytest.raises(HubError, match="has no revision 'v9'"):
        open_repository(cached, revision="v9")


def test_a_gated_model_says_how_to_get_access(hub: Hub) -> None:
    hub.gated.add("acme/tiny")
    with pytest.raises(HubError, match=r"gated\. Ask for access at .*TOKEN"):
        open_repository(hub.publish("acme/tiny", FILES)).fetch(NEEDED)


def test_no_network_and_no_cache_says_so(hub: Hub) -> None:
    hub.stop()
    with pytest.raises(HubError, match="Check the network"):
        open_repository(f"{hub.scheme}://acme/tiny")


def test_a_full_disk_is_a_storage_error_and_a_later_fetch_recovers(hub: Hub) -> None:
    resource = pytest.importorskip("resource")
    repository = open_repository(hub.publish("acme/big", {"model.safetensors": bytes(40_000_000)}))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000_000, limits[1]))  # above the size of pytest's own log
    try:
        with pytest.raises(StorageError, match="Make room"):
            repository.fetch(repository.files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(HubError, match="downloads are off"):
        open_repository(repository.source, local_files_only=True)

    repository.fetch(repository.files)
    assert (repository.folder / "model.safetensors").stat().st_size == 40_000_000


def test_names_that_leave_the_folder_are_never_fetched(hub: Hub, tmp_path: Path) -> None:
    escaping = ["../out.json", "a/../../out.json", "..\\out.json", "C:out.json", str(tmp_path / "out.json")]
    repository = open_repository(hub.publish("acme/tiny", dict.fromkeys([*escaping, "config.json"], b"{}")))
    repository.fetch(escaping)
    assert repository.files == {"config.json"}
    assert not hub.downloads


def test_ctrl_c_does_not_wait_for_a_download(hub: Hub) -> None:
    started = threading.Event()
    hub.on_download = lambda: started.set() or threading.Event().wait()
    source = hub.publish("acme/tiny", FILES)
    program = f"import modelyard.hub; modelyard.hub.open_repository({source!r}).fetch(['config.json'])"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        try:
            assert started.wait(30)
            process.send_signal(signal.SIGINT)
            assert process.wait(5) == -signal.SIGINT
        finally:
            process.kill()
