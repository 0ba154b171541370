"""Each failure of a hub is told by its real cause."""

import shutil
import subprocess
import time

import pytest
from huggingface_hub import close_session, constants

from modelyard import build_pipeline
from modelyard.errors import HubError, ModelError
from modelyard.hub import open_repository
from tests.hub.servers import Reply

FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
LIMITED = Reply(429, headers={"Retry-After": "2"})


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The clients' pauses between tries, which take no time here."""
    asked, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: asked.append(seconds) if seconds > 0.2 else sleep(seconds))
    return asked


def download(hub, stage, reply):
    """From the listing or from the download on, the hub gives `reply()`."""
    source = hub.publish("acme/tiny", FILES)
    hub.override = reply if stage == "listing" else None
    repository = open_repository(source)
    hub.override = reply
    repository.fetch(["model.safetensors"])
    return repository


@pytest.mark.parametrize("stage", ["listing", "download"])
@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(402), r"refused the request \(HTTP 402\)"),
        (Reply(403), "[Aa]sk for access at"),
        (Reply(407), "proxy refused"),
        (LIMITED, "limits the rate"),
        (Reply(503), r"busy or down \(HTTP 503\)"),
        (Reply(200, b"<html>Log in to the hotel's network</html>"), "login page"),
    ],
    ids=lambda value: str(value.status) if isinstance(value, Reply) else "",
)
def test_an_answer_is_not_blamed_on_the_network(hub, stage, reply, message):
    with pytest.raises(HubError, match=message) as caught:
        download(hub, stage, lambda: reply)
    assert "Check the network" not in str(caught.value)


@pytest.mark.parametrize("stage", ["listing", "download"])
def test_a_rate_limit_is_waited_out_as_the_hub_asks(hub, stage, waits, monkeypatch):
    monkeypatch.setattr("modelscope_hub._legacy_api.REPO_TREE_PAGE_MAX_ATTEMPTS", 2)
    monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_RETRY_TIMES", 1)
    times = []

    def limited_for_a_while():
        times.append(time.monotonic() + sum(waits))
        return LIMITED if times[-1] < times[0] + 2 else hub.answer(hub.requests[-1])

    repository = download(hub, stage, limited_for_a_while)
    assert (repository.folder / "model.safetensors").read_bytes() == b"weights"
    assert sum(each < times[0] + 2 for each in times) <= 2


def test_a_token_that_is_rejected_is_named(hub, monkeypatch):
    for variable in ("HF_TOKEN", "MODELSCOPE_API_TOKEN"):
        monkeypatch.setenv(variable, "made-up")
    rejected = Reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
    with pytest.raises(HubError, match="rejects your token") as caught:
        download(hub, "listing", lambda: rejected)
    assert "made-up" not in str(caught.value)


def test_a_disabled_model_is_not_called_gated(huggingface):
    disabled = Reply(403, headers={"X-Error-Message": "Access to this resource is disabled."})
    with pytest.raises(HubError, match="has been disabled"):
        download(huggingface, "download", lambda: disabled)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_that_is_not_trusted_is_named_with_a_remedy_that_works(hub, tmp_path, monkeypatch):
    pem = tmp_path / "server.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    hub.use_tls(pem)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", hub.url)
    source = hub.publish("acme/tiny", FILES)
    with pytest.raises(HubError, match="certificate is not trusted") as caught:
        open_repository(source)

    monkeypatch.setenv(str(caught.value).partition("authority in ")[2].partition(",")[0], str(pem))
    close_session()
    try:
        assert open_repository(source).files == set(FILES)
    finally:
        close_session()


@pytest.mark.parametrize("lacking", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_file_that_the_cache_lacks_is_blamed_on_what_kept_it_away(hub, tiny_llama, lacking):
    checkpoint = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
    source = hub.publish("acme/tiny", checkpoint)
    open_repository(source).fetch(checkpoint.keys() - {lacking})
    with pytest.raises(HubError, match=r"only partly in the .* cache, and downloads are off"):
        build_pipeline("text-generation", source, local_files_only=True)
    for reply, message in ((Reply(503), "busy or down"), (LIMITED, "limits the rate")):
        hub.override = lambda reply=reply: reply
        with pytest.raises(HubError, match=message):
            build_pipeline("text-generation", source)


def test_a_graph_that_the_cache_lacks_is_too(hub):
    source = hub.publish("acme/tiny", {"config.json": b"{}", "model.onnx": b""})
    open_repository(source).fetch(["config.json"])
    for name in (source, f"{source}/model.onnx"):
        with pytest.raises(HubError, match="downloads are off"):
            build_pipeline("onnx-base", name, local_files_only=True)


def test_a_damaged_file_is_not_blamed_on_the_hub(hub, tiny_llama):
    checkpoint = {path.name: path.read_bytes() for path in tiny_llama.iterdir()} | {"tokenizer.json": b"{"}
    open_repository(source := hub.publish("acme/tiny", checkpoint)).fetch(checkpoint)
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        build_pipeline("text-generation", source, local_files_only=True)
