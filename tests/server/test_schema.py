"""Requests that schemathesis makes up from the server's own OpenAPI description, valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.headed_checkpoints import RANK, save_headed
from tests.server.harness import HELLO, named, serving
from tests.single_file.whispers import save_whisper, sound, wav

CHECKS = [not_a_server_error, checks.status_code_conformance, checks.content_type_conformance]
SOUND = wav(sound(seconds=0.5))
MODELS = {
    "/v1/completions": "tiny/writer",
    "/v1/chat/completions": "tiny/writer",
    "/v1/responses": "tiny/writer",
    "/v1/embeddings": "embedder",
    "/v1/rerank": "ranker",
    "/v2/rerank": "ranker",
    "/v1/pipelines/{name}": "tiny/writer",
    "/v1/audio/transcriptions": "listener",
    "/v1/audio/translations": "listener",
}


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    save_whisper(folder := tmp_path_factory.mktemp("listener"), ends=True)
    with named("listener", "auto-speech-recognition", folder, temperature=0) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def api(writer, embedder, listener, tmp_path_factory):
    save_headed(folder := tmp_path_factory.mktemp("ranker"), RANK)
    with serving(writer, embedder, listener, named("ranker", RANK, folder), new_tokens=8) as running:
        yield schemathesis.openapi.from_url(f"{running.url}/openapi.json")


def test_every_route_with_a_body_is_tried(api):
    assert {path for path, methods in api.raw_schema["paths"].items() if "post" in methods} == MODELS.keys()


@pytest.mark.filterwarnings("ignore:initial_prompt has")
@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", MODELS)
def test_answers_fit_the_description(api, path, mode):
    statuses = set()

    @settings(
        max_examples=25,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def send(data):
        in_path = {"path_parameters": {"name": MODELS[path]}} if "{" in path else {}
        case = data.draw(api[path]["POST"].as_strategy(generation_mode=mode, **in_path))
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            case.body["model"] = MODELS[path]  # or every answer would be a 404
        if mode is GenerationMode.POSITIVE and "audio" in path and data.draw(st.integers(0, 3)) < 3:
            case.body["file"] = SOUND  # made-up bytes are never audio
        if mode is GenerationMode.POSITIVE and "chat" in path and data.draw(st.integers(0, 3)) == 0:
            case.body = {"model": MODELS[path], "messages": HELLO}  # made-up parameters seldom go together
        statuses.add(case.call_and_validate(checks=[*CHECKS, checks.response_schema_conformance]).status_code)

    send()
    assert (200 if mode is GenerationMode.POSITIVE and "{" not in path else 400) in statuses


@pytest.mark.parametrize("form", ["json", "text", "verbose_json", "srt", "vtt"])
@pytest.mark.parametrize("path", [path for path in MODELS if "audio" in path])
def test_a_transcript_in_each_format_fits_the_description(api, path, form):
    body = {"model": "listener", "file": SOUND, "response_format": form}
    case = api[path]["POST"].Case(body=body, media_type="multipart/form-data")
    response = case.call_and_validate(checks=[*CHECKS, checks.response_schema_conformance])
    assert response.status_code == 200, response.text
    assert form != "verbose_json" or response.json()["segments"]
