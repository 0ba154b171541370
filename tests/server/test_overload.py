"""Bursts, clients that stall, and requests that would multiply their own work."""

import asyncio
import contextlib
import http.client
import select
import threading
import time

import pytest

from modelyard import Pipeline
from modelyard.pipelines.crew import Crew
from modelyard.server import Limits, create_app
from modelyard.server.connections import PIPELINED
from modelyard.server.listening import Server, listen, url_of
from modelyard.server.served import only
from tests.server.harness import HELLO, PATIENCE, Hold, Running, call_threads, eventually, refusal, rest, serving

WRITER = "tiny/writer"
SAMPLES = {"do_sample": True, "num_return_sequences": 32, "max_new_tokens": 1}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


class Talker(Pipeline):
    """Its answers are larger than the system's buffers."""

    def forward(self, inputs):
        return "a" * inputs

    def stream(self, inputs):
        while True:
            yield "a" * inputs


@pytest.mark.parametrize(
    ("route", "body", "places"),
    [
        ("completions", {"model": WRITER, "prompt": ["a", "b"], "n": 16, "max_tokens": 1}, 32),
        ("chat/completions", {"model": WRITER, "messages": HELLO, "n": 32, "max_tokens": 1, "stream": True}, 32),
        ("responses", {"model": WRITER, "input": "fox", "max_output_tokens": 1, "stream": True}, 1),
        ("pipelines/text-generation", {"input": "fox", "options": SAMPLES}, 32),
    ],
)
def test_a_burst_takes_no_more_than_the_queue_and_no_thread_for_each_request(writer, route, body, places):
    admitted, engine = 64 // places, writer.model.engine
    with serving(writer, queue=64) as running, contextlib.ExitStack() as stack, Hold(engine._decoder, "step") as hold:
        connections = [stack.enter_context(running.connect(route, body)) for _ in range(100)]
        eventually(lambda: running.metric("requests_total", status="429") == 100 - admitted)
        eventually(lambda: hold.seen and call_threads() == 1)
        assert running.metric("queue") == 64
        assert sum(request.search.width for request in [*engine._scheduler.waiting, *engine._scheduler.running]) <= 64
        hold.released.set()
        assert [connection.recv(12) for connection in connections].count(b"HTTP/1.1 200") == admitted
        eventually(lambda: running.metric("queue") == 0)


def test_every_route_that_works_is_refused_when_the_queue_is_full():
    pipe = Pipeline()
    with serving(pipe, queue=1) as running, Hold(pipe, "forward") as hold:
        paths = [path for path, verbs in running.http.get("/openapi.json").json()["paths"].items() if "post" in verbs]
        assert {"/v1/responses", "/v2/rerank", "/v1/audio/transcriptions"} < set(paths)
        with running.connect("pipelines/Pipeline", {"input": 1}):
            eventually(lambda: hold.seen)
            assert {refusal(running.http.post(path, json={}), 429)["code"] for path in paths} == {"queue_full"}
            assert all(running.http.get(path).is_success for path in ("/live", "/ready", "/metrics", "/v1/models"))


def test_a_request_that_is_larger_than_the_queue_runs_alone(writer):
    with serving(writer, queue=2) as running:
        assert len(running.post("completions", model=WRITER, prompt="fox", n=5).json()["choices"]) == 5


def test_hooks_share_a_few_threads_and_a_client_that_left_gets_none():
    pipe = Pipeline()
    with serving(pipe, call_threads=2) as running, contextlib.ExitStack() as stack, Hold(pipe, "forward") as hold:
        connections = []
        for number in range(6):
            connections.append(stack.enter_context(running.connect("pipelines/Pipeline", {"input": number})))
            eventually(
                lambda: len(hold.seen) == min(len(connections), 2) and running.metric("queue") == len(connections)
            )
        eventually(lambda: call_threads() == 2)
        connections.pop(3).close()
        eventually(lambda: running.metric("queue") == 5)
        hold.released.set()
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}
    assert sorted(hold.seen) == [0, 1, 2, 4, 5]


def test_an_idle_worker_takes_the_next_call_and_a_busy_one_holds_up_none():
    crew, released = Crew(2, linger=2 * PATIENCE), threading.Event()

    def thread(wait=lambda: None):
        wait()
        yield threading.current_thread()

    async def main():
        first = await only(crew.run(thread()))
        eventually(lambda: crew._idle)
        crew._linger = 0  # from its next wait on
        held = asyncio.create_task(only(crew.run(thread(lambda: released.wait(PATIENCE)))))
        await asyncio.sleep(0)
        eventually(lambda: not crew._runnable)
        other = await only(crew.run(thread()))
        released.set()
        assert await held is first is not other

    asyncio.run(main())


def test_a_queue_s_worth_may_wait_for_the_models_and_a_client_that_left_gives_up_its_place():
    limits, body = Limits(queue=2), {"input": 1}
    with listen("127.0.0.1", 0, allow_no_key=False) as listener, Server(listener, limits) as server:
        running = Running(url_of(listener))
        with running.http, running.connect("pipelines/Pipeline", body) as patient:
            with running.connect("pipelines/Pipeline", body):
                eventually(lambda: server._early.taken == 2)
                assert refusal(running.post("pipelines/Pipeline", **body), 429)["code"] == "queue_full"
                assert [running.http.get(path).status_code for path in ("/live", "/ready")] == [200, 503]
            eventually(lambda: server._early.taken == 1)
            server.open(create_app([Pipeline()], limits=limits))
            assert patient.recv(12) == b"HTTP/1.1 200"


def test_every_wait_on_a_client_ends(caplog):
    with serving(Talker(), client_seconds=1) as running, contextlib.ExitStack() as stack:
        silent, headers, later, body, refused, answer, stream = map(
            stack.enter_context,
            [
                running.send(b""),
                running.send(HEALTH),
                running.send(HEALTH + b"\r\n"),
                running.connect("pipelines/Talker", {}, length=100),
                running.connect("pipelines/Talker", {}, length=10**9),
                running.connect("pipelines/Talker", {"input": 30_000_000}),
                running.connect("pipelines/Talker", {"input": 100_000, "stream": True}),
            ],
        )
        assert [each.recv(12)[-3:] for each in (later, body, refused)] == [b"200", b"408", b"413"]
        later.sendall(HEALTH)
        eventually(lambda: running.metric("requests_total", status="499") == 2 and running.metric("queue") == 0)
        assert (rest(silent), rest(headers)) == (b"", b"")
        start = time.monotonic()
        assert all(len(rest(each)) < 30_000_000 for each in (later, body, refused, answer, stream))
        assert time.monotonic() - start < 60  # sooner than an idle connection would be closed
    assert caplog.text == ""


def test_a_stalled_reader_loses_its_place_under_any_asgi_server():
    app, sent = create_app([Talker()], limits=Limits(client_seconds=0.05)), []
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/v1/pipelines/Talker", "headers": headers, "query_string": b""}

    async def main():
        (incoming := asyncio.Queue()).put_nowait({"type": "http.request", "body": b'{"input": 5, "stream": true}'})

        async def send(message):
            sent.append(message)
            if len(sent) == 3:
                await asyncio.Event().wait()

        await asyncio.wait_for(app(scope, incoming.get, send), PATIENCE)

    asyncio.run(main())
    eventually(lambda: app.state.service.queue.taken == 0)
    assert (sent[0]["status"], len(sent)) == (200, 3)


def test_headers_get_no_more_time_for_coming_slowly():
    with serving(Pipeline(), client_seconds=0.3) as running, running.send(HEALTH + b"X: ") as connection:
        drops = 0
        with contextlib.suppress(ConnectionError):
            while drops < 400 and not select.select([connection], [], [], 0.05)[0]:
                drops += connection.send(b"a")
        assert (drops < 400, rest(connection)) == (True, b"")


def test_a_slow_reader_that_keeps_reading_gets_everything():
    with serving(Talker(), client_seconds=2) as running, running.connect("pipelines/Talker", {"input": 30 << 20}) as it:
        with http.client.HTTPResponse(it) as response:
            response.begin()
            pieces = [time.sleep(0.1) or len(piece) for piece in iter(lambda: response.read(1 << 20), b"")]
        assert sum(pieces) == (30 << 20) + len('""')


@pytest.mark.parametrize(
    ("start", "endless"),
    [
        (HEALTH + b"X: ", b"a"),
        (b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"X: a\r\n"),
        (b"", HEALTH + b"\r\n"),
    ],
    ids=["headers", "trailers", "requests"],
)
def test_a_connection_cannot_pile_up_what_is_not_a_body(start, endless):
    with serving(Pipeline()) as running, running.send(start) as connection:
        with pytest.raises(ConnectionError):
            connection.sendall(endless * (30_000_000 // len(endless)))
        assert rest(connection).count(b" 200 OK") <= PIPELINED
        assert running.http.get("/health", headers={"X": "a" * 30_000}).is_success


def test_an_option_counts_once_for_each_text_that_it_is_read_with(server):
    many = {"source_sentence": ["fox"], "sentences_to_compare": ["dog"] * 2047}
    error = refusal(server.post("pipelines/embedder", input=many, options={"prompt": "a " * 195_000}))
    assert (error["param"], error["code"]) == ("options", "limit_exceeded")
    assert server.post("pipelines/embedder", input="fox", options={"prompt": "a " * 5000}).is_success
    labels = {"candidate_labels": ",".join("a" * 100)}
    assert "3,200 texts" in refusal(server.post("pipelines/embedder", input=["fox"] * 32, options=labels))["message"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("pipelines/embedder", {"input": {"source_sentence": ["fox"] * 2048}, "options": {"prompt": "a " * 1000}}),
        ("embeddings", {"model": "embedder", "input": ["fox"] * 2048}),
    ],
)
def test_tokenising_ends_when_the_client_leaves(server, embedder, route, body):
    left = server.metric("requests_total", status="499")
    with Hold(embedder, "_tokenize") as hold:
        with server.connect(route, body):
            eventually(lambda: hold.seen)
        eventually(lambda: server.metric("requests_total", status="499") > left)
        assert server.http.get("/health").is_success
        hold.released.set()
        eventually(lambda: server.metric("queue") == 0 and not call_threads())
    assert len(hold.seen) == 1
