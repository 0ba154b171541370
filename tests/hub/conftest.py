import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from huggingface_hub import constants

from tests.hub.servers import Hub, HuggingFaceHub, ModelScopeHub


@pytest.fixture
def loopback_only(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Refuse to look up any other host, and fail the test even if a client swallows the refusal."""
    strangers: list[str] = []
    look_up = socket.getaddrinfo

    def guarded(host: str, *args: Any, **keywords: Any) -> Any:
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(f"{host} is not the loopback address")
        return look_up(host, *args, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("MODELYARD_HUB", raising=False)
    yield
    assert not strangers


@pytest.fixture
def huggingface(loopback_only: None, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    home = tmp_path / "huggingface"
    with HuggingFaceHub() as server:
        for name, value in server.environment(home).items():
            monkeypatch.setenv(name, value)
        # huggingface_hub read the environment when it was imported.
        for name, constant in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, constant)
        if hub := sys.modules.get("transformers.utils.hub"):  # its client keeps the address that it was made with
            monkeypatch.setattr(hub, "_hf_api", None, raising=False)
        yield server


@pytest.fixture
def modelscope(loopback_only: None, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hub]:
    with ModelScopeHub() as server:
        for name, value in server.environment(tmp_path / "modelscope").items():
            monkeypatch.setenv(name, value)
        # The client backs off for up to half a minute before it reports a failure.
        monkeypatch.setattr("modelscope_hub._legacy_api.REPO_TREE_PAGE_MAX_ATTEMPTS", 1)
        monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_RETRY_TIMES", 0)
        monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_INTEGRITY_RETRY_BACKOFF", 0)
        yield server


@pytest.fixture(params=["huggingface", "modelscope"])
def hub(request: pytest.FixtureRequest) -> Any:
    return request.getfixturevalue(request.param)
