"""What an operator sees: logs, request ids, probes and metrics."""

import json
import logging

import pytest

from modelyard import Pipeline
from modelyard.server.logs import JsonFormatter, TextFormatter
from tests.server.harness import Hold, eventually, named, refusal, serving

WRITER, SECRET = "tiny/writer", "swordfish"
MESSAGES = [{"role": "user", "content": SECRET}]


@pytest.fixture
def log(caplog):
    """The entries so far, at the default level."""
    caplog.set_level(logging.INFO, "modelyard")
    caplog.handler.setFormatter(JsonFormatter())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def entry_of(log, response):
    def found():
        return [each for each in log() if each.get("request_id") == response.headers["x-request-id"] and "ms" in each]

    eventually(found)
    [entry] = found()
    return entry


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "prompt"),
    [
        ("completions", {"model": WRITER, "prompt": SECRET}, SECRET),
        ("chat/completions", {"model": WRITER, "messages": MESSAGES, "logprobs": True}, MESSAGES),
        ("responses", {"model": WRITER, "input": SECRET}, MESSAGES),
        ("pipelines/text-generation", {"input": SECRET}, SECRET),
    ],
)
def test_each_request_is_logged_and_measured_without_its_text(server, writer, log, route, body, prompt, stream):
    names = ("token_seconds_count", "tokens_total", "queue_seconds_count")
    usage, before = writer(prompt)["usage"], [server.metric(name, model=WRITER) for name in names]
    entry = entry_of(log, server.post(route, **body, stream=stream))
    assert (entry["level"], entry["status"], entry["model"], entry["client"]) == ("info", 200, WRITER, "127.0.0.1")
    assert (entry["prompt_tokens"], entry["completion_tokens"]) == (usage["prompt_tokens"], 8)
    assert entry["ms"] > 0
    assert SECRET not in str(log())
    added = [server.metric(name, model=WRITER) - count for name, count in zip(names, before, strict=True)]
    assert added == [7, usage["total_tokens"], 2]


def test_embeddings_are_logged_with_their_tokens(server, log):
    response = server.post("embeddings", model="embedder", input=[SECRET, "fox"])
    assert entry_of(log, response)["prompt_tokens"] == response.json()["usage"]["prompt_tokens"]


def test_no_refusal_or_failure_logs_what_a_client_sent(log, caplog):
    class Lookup(Pipeline):
        def forward(self, inputs):
            return {}[inputs]

    with serving(Lookup()) as running:
        refused = [running.http.get(f"/v1/models/{SECRET}?{SECRET}"), running.post(SECRET, **{SECRET: SECRET})]
        failed = running.post("pipelines/Lookup", input=SECRET)
        assert [entry_of(log, each)["status"] for each in (*refused, failed)] == [404, 404, 500]
        [error] = [each for each in log() if each["level"] == "error"]
        assert error["request_id"] == failed.headers["x-request-id"]
        assert "return {}[inputs]" in error["message"]
        assert SECRET not in caplog.text

        caplog.set_level(logging.DEBUG, "modelyard")
        running.post("pipelines/Lookup", input=SECRET)
        assert f"KeyError: '{SECRET}'" in caplog.text


def test_a_request_keeps_its_own_id_if_that_is_plain(server, log):
    def id_for(given):
        return entry_of(log, server.http.get("/v1/models", headers={"X-Request-ID": given}))["request_id"]

    assert id_for("job-7:a") == "job-7:a"
    assert all(id_for(given).startswith("req_") for given in ("a b=c", "a" * 200, ""))
    raw = server.openai.completions.with_raw_response.create(model=WRITER, prompt="fox")
    assert raw.parse()._request_id == entry_of(log, raw)["request_id"]
    assert raw.parse()._request_id.startswith("req_")


def test_a_value_cannot_forge_a_line_of_text():
    record = logging.makeLogRecord({"levelname": "INFO", "msg": "one\ntwo", "fields": {"client": "a\n\x1b[2J b=c"}})
    assert TextFormatter().format(record).split(" ", 1)[1] == 'INFO one client="a\\n\\u001b[2J b=c"\n    two'


def test_probes_are_logged_only_when_they_fail_and_a_closed_model_is_not_ready(log):
    with serving(pipe := Pipeline()) as running:
        assert all(running.http.get(path).is_success for path in ("/live", "/ready", "/health", "/metrics"))
        pipe.close()
        assert refusal(unready := running.http.get("/ready"), 503)["code"] == "not_ready"
        assert running.http.get("/live").is_success
        assert [entry_of(log, unready)] == log()


def test_metrics_follow_the_cache_and_the_wait_for_it(writer, kernels):
    pipe = named("small", "text-generation", writer.model.model_dir, attention_cache_mb=2, kernels=kernels)
    body = {"model": "small", "prompt": "fox " * 40, "max_tokens": 2}
    with pipe, serving(pipe) as running:

        def cache():
            return [running.metric("cache_bytes", kind=kind) for kind in ("budget", "used", "prefixes")]

        assert cache() == [2e6, 0, 0]
        with Hold(pipe.model.engine._decoder, "step") as hold, running.connect("completions", body) as first:
            eventually(lambda: hold.seen)
            with running.connect("completions", body) as second:
                eventually(lambda: running.metric("queue_seconds_count", stage="thread") == 2)
                assert running.metric("queue_seconds_count", stage="batch") == 1
                hold.released.set()
                assert first.recv(12) == second.recv(12) == b"HTTP/1.1 200"
        assert running.metric("queue_seconds_count", stage="batch") == 2
        assert running.metric("queue_seconds_sum", stage="batch") > 0
        budget, used, prefixes = cache()
        assert 0 < prefixes < budget
        assert used == prefixes if kernels == "native" else 0 < used <= budget
