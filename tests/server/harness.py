"""The real server on a loopback port, in a thread, so that tests can look at its pipelines."""

import contextlib
import json
import socket
import threading
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from modelyard import build_pipeline
from modelyard.server import Limits, create_app
from modelyard.server.listening import Server, listen, url_of

HELLO = [{"role": "user", "content": "Hello there!"}]
PATIENCE = 120


def named(name, task, model=None, **keywords):
    loading = {"threads": 1, "device": "cpu"} if model else {}
    return build_pipeline(task, model, config={"name": name}, **loading, **keywords)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Running:
    def __init__(self, url, key="unused"):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        # The client then holds each answer to its types, which are generated from OpenAI's specification.
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, _strict_response_validation=True
        )

    def post(self, route, **body):
        return self.http.post(f"/v1/{route}", json=body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"modelyard_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def connect(self, route, body, length=None):
        """A request on a bare socket, for a client that is to leave or to stall."""
        content = json.dumps(body).encode()
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        return self.send(f"{head}Content-Length: {length or len(content)}\r\n\r\n".encode() + content)

    def send(self, data):
        address = httpx.URL(self.url)
        connection = socket.create_connection((address.host, address.port), PATIENCE)
        connection.sendall(data)
        return connection


def rest(connection):
    """All that comes until the server ends the connection."""
    pieces = []
    with contextlib.suppress(ConnectionError):
        while piece := connection.recv(2**20):
            pieces.append(piece)
    return b"".join(pieces)


def call_threads():
    return sum(thread.name.startswith("modelyard") for thread in threading.enumerate())


@contextlib.contextmanager
def serving(*pipes, allow_no_key=False, **limits):
    app = create_app(pipes, limits=(chosen := Limits(**limits)), allow_no_key=allow_no_key)
    with listen("127.0.0.1", 0, allow_no_key=False) as listener, Server(listener, chosen) as server:
        server.open(app)
        running = Running(url_of(listener))
        running.service = app.state.service
        with running.http, running.openai:
            yield running


def refusal(response, status=400):
    """The error of an answer that must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def events(response):
    *lines, last = response.text.removesuffix("\n\n").split("\n\n")
    assert (response.headers["content-type"].split(";")[0], last) == ("text/event-stream", "data: [DONE]")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


class Hold:
    """Holds a method at its start until it is released, and records its first argument."""

    def __init__(self, owner, method):
        self.seen, self.released = [], threading.Event()
        self._owner, self._method, self._original = owner, method, getattr(owner, method)

    def __call__(self, first, *arguments, **keywords):
        self.seen.append(first)
        assert self.released.wait(PATIENCE)
        return self._original(first, *arguments, **keywords)

    def __enter__(self):
        setattr(self._owner, self._method, self)
        return self

    def __exit__(self, *exception):
        self.released.set()
        delattr(self._owner, self._method)
