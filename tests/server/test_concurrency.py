"""Requests beside one another. The model is held at a step, so nothing here depends on timing."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.server.harness import HELLO, Hold, eventually, named, refusal, serving

WRITER = "tiny/writer"


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as made:
        yield made


def waiting(pipe):
    return len(pipe.model.engine._scheduler.waiting) + pipe.model.engine.active


def test_requests_join_the_running_batch_and_get_their_own_text(server, writer, pool):
    prompts = [f"{number} foxes" for number in range(8)]
    expected = [writer(prompt, max_new_tokens=30)["text"] for prompt in prompts]
    with Hold(writer.model.engine._decoder, "step") as hold:
        answers = [pool.submit(server.post, "completions", model=WRITER, prompt=p, max_tokens=30) for p in prompts]
        eventually(lambda: waiting(writer) == 8)
        hold.released.set()
        assert [answer.result().json()["choices"][0]["text"] for answer in answers] == expected
    assert max(map(len, hold.seen)) == 8


def test_a_long_prompt_is_read_between_the_tokens_of_a_stream(server, writer, pool):
    with Hold(writer.model.engine._decoder, "step") as hold:
        stream = pool.submit(server.post, "completions", model=WRITER, prompt="fox", max_tokens=300, stream=True)
        eventually(lambda: hold.seen)
        long = pool.submit(server.post, "completions", model=WRITER, prompt="unread " + "z" * 2000, max_tokens=1)
        eventually(lambda: waiting(writer) == 2)
        hold.released.set()
        assert long.result().json()["usage"]["prompt_tokens"] > 2000
        assert stream.result().is_success
    reading = [feeds for feeds in hold.seen if any(len(feed.tokens) > 16 for feed in feeds)]
    assert len(reading) >= 4
    assert {len(feeds) for feeds in reading} == {2}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"model": WRITER, "messages": HELLO, "max_tokens": 4000}),
        ("pipelines/text-generation", {"input": "fox", "options": {"max_new_tokens": 4000}}),
    ],
)
def test_a_client_that_leaves_frees_its_slot_after_the_step_under_way(server, writer, route, body, stream):
    left = server.metric("requests_total", status="499")
    with Hold(writer.model.engine._decoder, "step") as hold:
        with server.connect(route, {**body, "stream": stream}):
            eventually(lambda: hold.seen)
            assert server.metric("slots", model=WRITER) == 1
        eventually(lambda: server.metric("requests_total", status="499") > left)
        assert server.http.get("/health").is_success
        hold.released.set()
        eventually(lambda: server.metric("queue") == 0)
    assert (len(hold.seen), server.metric("slots")) == (1, 0)


def test_leaving_in_the_middle_stops_every_choice(server, writer):
    written = server.metric("tokens_total", kind="completion")
    with server.openai.chat.completions.create(model=WRITER, messages=HELLO, n=3, max_tokens=4000, stream=True) as it:
        assert next(it).choices
    eventually(lambda: server.metric("queue") == 0)
    assert (writer.model.engine.active, server.metric("tokens_total", kind="completion")) == (0, written)


def test_a_failure_in_a_stream_reaches_its_reader_alone(server, writer, pool, monkeypatch, caplog):
    from modelyard.generation.sampling import Sampling

    def advance(search, logits, original=Sampling.advance):
        if search.options.seed == 13 and len(search.live[0]) > search.prompt_length + 20:
            raise RuntimeError(f"a secret path, {search.options.seed}")
        return original(search, logits)

    def read(seed):
        chunks = server.openai.chat.completions.create(**asked, seed=seed, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    monkeypatch.setattr(Sampling, "advance", advance)
    asked = {"model": WRITER, "messages": HELLO, "max_tokens": 40}
    with Hold(writer.model.engine._decoder, "step") as hold:
        failing, sound = pool.submit(read, 13), pool.submit(read, 1)
        eventually(lambda: waiting(writer) == 2)
        hold.released.set()
        with pytest.raises(openai.APIError, match="log has the cause"):
            failing.result()
        assert sound.result() == writer(HELLO, max_new_tokens=40)["text"]
    assert "secret" not in json.dumps(refusal(server.post("chat/completions", **asked, seed=13), 500))
    assert "RuntimeError" in caplog.text
    assert "a secret path, 13" not in caplog.text


def test_embedding_requests_share_a_batch_and_fail_alone(embedder, pool):
    inputs = [["fox"], ["the sea", "the shore"], ["dog", "the sea " * 20], ["boats"]]
    pipe = named("strict", "sentence-embedding", embedder.model.model_dir, truncation=False)
    with pipe, serving(pipe) as running, Hold(pipe, "forward") as hold:
        answers = []
        for texts in inputs:
            answers.append(pool.submit(running.post, "embeddings", model="strict", input=texts))
            eventually(lambda: hold.seen and len(running.service.served["strict"].batcher._waiting) == len(answers) - 1)
        assert running.http.get("/health").is_success
        hold.released.set()
        assert refusal(answers.pop(2).result())["message"].startswith("Input 1: The text has")
        vectors = [each["embedding"] for answer in answers for each in answer.result().json()["data"]]
    assert list(map(len, hold.seen)) == [1, 4]
    expected = [result["text_embedding"] for result in embedder(["fox", "the sea", "the shore", "boats"])]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
