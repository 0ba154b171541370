"""Requests that schemathesis makes up from the server's own OpenAPI description, valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.server.harness import serving

CHECKS = [not_a_server_error, checks.status_code_conformance, checks.content_type_conformance]
MODELS = {
    "/v1/completions": "tiny/writer",
    "/v1/chat/completions": "tiny/writer",
    "/v1/embeddings": "embedder",
    "/v1/pipelines/{name}": "tiny/writer",
    "/v1/audio/transcriptions": "tiny/writer",
    "/v1/audio/translations": "tiny/writer",
}


@pytest.fixture(scope="module")
def api(writer, embedder):
    with serving(writer, embedder, new_tokens=8) as running:
        yield schemathesis.openapi.from_url(f"{running.url}/openapi.json")


def test_every_route_with_a_body_is_tried(api):
    assert {path for path, methods in api.raw_schema["paths"].items() if "post" in methods} == MODELS.keys()


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", MODELS)
def test_answers_fit_the_description(api, path, mode):
    statuses = set()

    @settings(
        max_examples=10 if "audio" in path else 25,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def send(data):
        named = {"path_parameters": {"name": MODELS[path]}} if "{" in path else {}
        case = data.draw(api[path]["POST"].as_strategy(generation_mode=mode, **named))
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = MODELS[path]  # or every answer would be a 404
        statuses.add(case.call_and_validate(checks=[*CHECKS, checks.response_schema_conformance]).status_code)

    send()
    assert (200 if mode is GenerationMode.POSITIVE and "audio" not in path and "{" not in path else 400) in statuses
