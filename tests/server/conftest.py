import os

import pytest

from tests.checkpoints import save_causal
from tests.encoder_checkpoints import save_bert, save_sentence_files, save_t5
from tests.server.actors import Actor
from tests.server.harness import named, serving

# The frameworks read these as they are imported, and must report to nobody.
os.environ.update(
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LOGFIRE_SEND_TO_LOGFIRE="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
)


@pytest.fixture(scope="package", autouse=True)
def _no_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MODELYARD_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    """With no end token, it always writes as much as it may."""
    folder = tmp_path_factory.mktemp("writer")
    save_causal(folder, max_position_embeddings=4096, eos_token_id=None)
    with named("tiny/writer", "text-generation", folder, max_new_tokens=8) as pipe:
        yield pipe


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    save_bert(folder)
    save_sentence_files(folder, max_seq_length=16)
    with named("embedder", "sentence-embedding", folder) as pipe:
        yield pipe


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    save_t5(folder)
    with named("translator", "text2text-generation", folder, max_new_tokens=8) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def server(writer, embedder, translator):
    with serving(writer, embedder, translator) as running:
        yield running


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    made = Actor(tmp_path_factory.mktemp("actor"))
    with made.pipe:
        yield made


@pytest.fixture(scope="module")
def stage(actor):
    with serving(actor.pipe) as running:
        yield running


def pytest_itemcollected(item):
    """The client calls /v1/completions deprecated."""
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"))
