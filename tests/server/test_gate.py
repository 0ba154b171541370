"""Keys, limits, and clients that misbehave."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from modelyard import Pipeline
from modelyard.errors import ConfigError
from modelyard.server import Limits, create_app
from modelyard.server.access import Access
from tests.server.harness import Hold, eventually, refusal, serving

JSON = {"Content-Type": "application/json"}
FOX = {"model": "tiny/writer", "prompt": "fox"}


def test_a_key_guards_all_but_health_and_the_reference(writer, monkeypatch):
    monkeypatch.setenv("MODELYARD_API_KEY", "sesame")
    with serving(writer) as running:
        assert running.openai.with_options(api_key="sesame").completions.create(**FOX).choices[0].text
        with pytest.raises(openai.AuthenticationError):
            running.openai.completions.create(**FOX)
        for header in (b"", b"sesame", b"Basic sesame", b"Bearer sesam", "Bearer é".encode()):
            assert refusal(running.http.get("/v1/models", headers={"Authorization": header}), 401)["code"]
        paths = ["/live", "/ready", "/health", "/docs", "/openapi.json", "/metrics", "/nowhere"]
        assert [running.http.get(path).status_code for path in paths] == [200] * 5 + [401] * 2


def test_an_empty_key_is_not_taken_for_none(writer, monkeypatch):
    monkeypatch.setenv("MODELYARD_API_KEY", "")
    with pytest.raises(ConfigError, match="empty"):
        create_app([writer])


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_needs_a_key_or_the_flag(address):
    Access("sesame", allow_no_key=False).check_address(address)
    Access(None, allow_no_key=True).check_address(address)
    with pytest.raises(ConfigError, match="--allow-no-key"):
        Access(None, allow_no_key=False).check_address(address)


@pytest.mark.parametrize("headers", [{"Host": "site.example"}, {"Origin": "https://site.example"}, {"Origin": "null"}])
def test_without_a_key_other_sites_pages_are_refused(server, writer, headers):
    refusal(server.http.get("/v1/models", headers=headers), 403)
    assert server.http.get("/v1/models", headers={"Host": "[::1]:80", "Origin": server.url}).is_success
    with serving(writer, allow_no_key=True) as running:
        assert running.http.get("/v1/models", headers=headers).is_success


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "not valid JSON"),
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b"\xff\xfe{}", "not valid JSON"),
        (b'{"model": "a", "prompt": "\\ud800"}', "not valid JSON"),
        (b'{"model": "a", "prompt": "a", "top_p": NaN}', "not valid JSON"),
        (b'{"model": "a", "prompt": "a", "top_p": 1e999}', "top_p"),
        (b"[" * 40 + b"]" * 40, "nests deeper than 32"),
        pytest.param(b"[" * 100_000, "recursion limit", id="deep"),
        pytest.param(b'{"' + b"k" * 100_000 + b'": 1}', "is not a parameter", id="long key"),
    ],
)
def test_a_malformed_body_is_a_400(server, content, message):
    assert message in refusal(server.http.post("/v1/completions", content=content, headers=JSON))["message"]


def test_every_error_has_openais_shape(server):
    assert "application/json" in refusal(server.http.post("/v1/completions", data=FOX))["message"]
    refusal(server.http.get("/v1/completions"), 405)
    refusal(server.http.post("/v1/moderations"), 404)
    refusal(server.http.post("/v1/audio/transcriptions", headers={"Content-Type": "multipart/form-data"}))


def test_sizes_are_limited(writer):
    with serving(writer, json_bytes=200, upload_bytes=1000, characters=50) as running:
        with running.connect("completions", {}, length=201) as connection:  # it is refused before it is sent
            assert connection.recv(12) == b"HTTP/1.1 413"
        unannounced = running.http.post("/v1/completions", content=iter([b" " * 150] * 2), headers=JSON)
        assert "json_bytes" in refusal(unannounced, 413)["message"]
        upload = running.http.post("/v1/audio/transcriptions", files={"file": bytes(30_000_000)})
        assert "upload_bytes" in refusal(upload, 413)["message"]
        assert "characters" in refusal(running.post("completions", **FOX | {"prompt": "a" * 51}))["message"]
        assert running.post("completions", **FOX | {"prompt": "a" * 50}).is_success


def test_a_full_queue_answers_429_while_the_model_is_busy():
    pipe = Pipeline()
    with serving(pipe, queue=2) as running, ThreadPoolExecutor() as pool, Hold(pipe, "forward") as hold:
        answers = [pool.submit(running.post, "pipelines/Pipeline", input=number) for number in (1, 2)]
        eventually(lambda: len(hold.seen) == 2)
        full = running.post("pipelines/Pipeline", input=3)
        assert (refusal(full, 429)["type"], full.headers["retry-after"]) == ("rate_limit_error", "1")
        assert running.http.get("/health").json() == {"status": "ok"}
        hold.released.set()
        assert [answer.result().json() for answer in answers] == [1, 2]
        assert running.post("pipelines/Pipeline", input=3).json() == 3


def test_a_client_that_waits_for_each_answer_never_fills_the_queue():
    with serving(Pipeline(), queue=1) as running:
        body = {"json": {"input": 1}, "headers": {"connection": "close"}}
        assert {running.http.post("/v1/pipelines/Pipeline", **body).status_code for _ in range(200)} == {200}


def test_work_that_was_left_behind_still_counts_against_the_queue():
    pipe = Pipeline()
    with serving(pipe, queue=1) as running, Hold(pipe, "forward") as hold:
        with running.connect("pipelines/Pipeline", {"input": 1}):
            eventually(lambda: hold.seen)
        eventually(lambda: running.metric("requests_total", status="499"))
        refusal(running.post("pipelines/Pipeline", input=2), 429)
        hold.released.set()
        eventually(lambda: running.metric("queue") == 0)


def test_metrics_count_requests_and_tokens(writer):
    with serving(writer) as running:
        usage = running.openai.completions.create(**FOX).usage
        running.post("completions", **FOX, stream=True)
        running.http.get("/v1/models/made-up")
        eventually(lambda: running.metric("requests_total", route="/v1/completions", status="200") == 2)
        assert running.metric("requests_total", route="/v1/models/{model}", status="404") == 1
        assert running.metric("tokens_total", model="tiny/writer", kind="prompt") == 2 * usage.prompt_tokens
        assert running.metric("tokens_total", kind="completion") == 16
        assert running.metric("first_chunk_seconds_count") == 1


def test_the_manual_states_each_limit_and_metric(server):
    page = (Path(__file__).parents[2] / "docs" / "server.md").read_text("utf-8")
    assert [name for name, value in Limits() if f"| `{name}` | {value:,} |" not in page] == []
    metrics = re.findall(r"# TYPE (modelyard_\w+) ", server.http.get("/metrics").text)
    assert "modelyard_queue" in metrics
    assert [name for name in metrics if f"`{name}`" not in page and not name.endswith("_created")] == []
