"""/v1/pipelines/{name}, and what keeps plugins behind it from files, URLs and models."""

import base64
import importlib
import socket
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import parser

from modelyard import Pipeline, build_pipeline
from modelyard.registry import PIPELINES
from tests.isolation import restored_registries  # noqa: F401
from tests.server.actors import OSLO, WEATHER, call, thinking
from tests.server.harness import HELLO, events, named, refusal, serving


def plugin(work, **attributes):
    def forward(self, inputs, **options):
        return {"answer": work(inputs)}

    PIPELINES.register_module("toy", module_name="toy")(type("Toy", (Pipeline,), {"forward": forward, **attributes}))
    return build_pipeline("toy")


def test_the_body_is_the_calls_result(server, writer, embedder):
    beams = {"num_beams": 2, "num_return_sequences": 2}
    assert server.post("pipelines/tiny/writer", input="fox", options=beams).json() == writer("fox", **beams)
    assert server.post("pipelines/text-generation", input=[HELLO, "fox"]).json() == writer([HELLO, "fox"])
    assert server.post("pipelines/text-generation", input=[]).json() == []
    pair = {"source_sentence": ["fox"], "sentences_to_compare": ["dog"]}
    answer = server.post("pipelines/embedder", input=pair).json()
    np.testing.assert_allclose(answer["text_embedding"], embedder(pair)["text_embedding"], atol=1e-5)


def test_it_streams(server, writer):
    chunks = events(server.post("pipelines/tiny/writer", input="fox", stream=True))
    assert chunks == list(writer.stream_generate("fox"))


def test_deltas_leave_out_what_was_sent(server, writer):
    asked = {"input": "fox", "options": {"max_new_tokens": 400}, "stream": True}
    whole, short = (server.post("pipelines/tiny/writer", **asked, deltas=deltas) for deltas in (False, True))
    assert events(short) == [{key: chunk[key] for key in chunk if key != "text"} for chunk in events(whole)]
    assert "".join(chunk["delta"] for chunk in events(short)) == events(whole)[-1]["text"]
    assert len(short.content) < 50 * 400 < len(whole.content)
    assert refusal(server.post("pipelines/tiny/writer", input="fox", deltas=True))["param"] == "deltas"


def test_deltas_of_thoughts_and_answers_add_up_and_calls_come_once(stage, actor):
    actor.says(thinking("It may rain.") + "Let me see. " + call(OSLO))
    options = {"tools": [{"type": "function", "function": WEATHER}]}
    chunks = events(stage.post("pipelines/actor", input=HELLO, options=options, stream=True, deltas=True))
    result = actor.pipe(HELLO, **options)
    for key in ("reasoning", "answer"):
        assert "".join(chunk[key] for chunk in chunks) == result[key] != ""
    assert [each["arguments"] for chunk in chunks for each in chunk.get("tool_calls", ())] == [{"city": "Oslo"}]


def test_an_error_can_take_its_inputs_place(server, writer):
    good, bad = server.post("pipelines/tiny/writer", input=["fox", 5], options={"on_error": "return"}).json()
    assert (good, bad["error"]["message"]) == (writer("fox"), "Input 1: Expected text, not int.")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": 5}, "Expected text"),
        ({"input": {"base64": "!"}}, "not valid base64"),
        ({"input": ["a"] * 33}, "33 sequences"),
        ({"input": ["a"] * 9, "options": {"num_beams": 4}}, "36 sequences"),
        ({"input": ["a", "b"], "stream": True}, "one input"),
        ({"options": {"max_new_token": 5}}, "Did you mean 'max_new_tokens'"),
        ({"options": {"min_length": 5000}}, "limit is 4,096"),
        ({"options": {"max_new_tokens": "5000"}}, "whole number"),
        ({"options": {"suppress_tokens": [1] * 5000}}, "4,096 values"),
        ({"options": {"inputs": "a"}}, "no option 'inputs'"),
        ({"options": {"model": "tiny/other"}}, "unknown option 'model'"),
        ({"options": {"draft_model": "tiny/other"}}, "how the model is loaded"),
    ],
)
def test_a_bad_call_is_a_400(server, body, message):
    assert message in refusal(server.post("pipelines/tiny/writer", **{"input": "fox", **body}))["message"]


def test_a_request_cannot_name_a_model_that_is_not_served(server, tiny_llama):
    refusal(server.post(f"pipelines/{tiny_llama}", input="fox"), 404)
    refusal(server.post("completions", model=str(tiny_llama), prompt="fox"), 404)


def test_built_in_pipelines_take_paths_and_urls_as_the_text_that_they_are(server, writer):
    for text in (__file__, f"{server.url}/health"):
        assert server.post("pipelines/tiny/writer", input=text).json() == writer(text)


def test_a_plugin_gets_text_and_bytes_and_may_use_scratch_files():
    def work(inputs):
        import colorsys  # noqa: F401

        with tempfile.NamedTemporaryFile() as file:
            file.write(inputs["data"])
            file.flush()
            return [inputs["text"].upper(), np.arange(2), Path(file.name).read_text()]

    with serving(plugin(work)) as running:
        sent = {"text": "Note: this and/or that...", "data": {"base64": base64.b64encode(b"abc").decode()}}
        assert running.post("pipelines/toy", input=sent).json() == {"answer": [sent["text"].upper(), [0, 1], "abc"]}


@pytest.fixture
def secret(tmp_path, monkeypatch):
    (tmp_path / "secret.txt").write_text("the secret")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "secret.txt"


@pytest.fixture
def bystander():
    """The URL of a port to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_plugin_is_never_handed_a_path_or_a_url(secret, bystander):
    seen = []
    with serving(plugin(seen.append)) as running:
        names = [str(secret), f"{secret}.absent", secret.name, secret.as_uri(), "~/a", "a/../../b", "C:\\a", bystander]
        for name in names:
            for body in ({"input": name}, {"input": [{"a": [name]}]}, {"input": 1, "options": {"a": name}}):
                assert "path or a URL" in refusal(running.post("pipelines/toy", **body))["message"]
    assert seen == []


def test_a_plugin_cannot_be_steered_by_a_part_of_an_address(secret, bystander, tiny_llama):
    ways = {
        "secret": lambda name: Path(f"{name}.txt").read_text(),
        "folder": lambda name: [path.name for path in secret.parent.iterdir()],
        bystander.removeprefix("http://"): lambda name: urllib.request.urlopen(f"http://{name}", timeout=1).read(),
        tiny_llama.name: lambda name: repr(build_pipeline("text-generation", tiny_llama.parent / name)),
    }
    with serving(plugin(lambda name: ways[name](name))) as running:
        for name in ways:
            assert "a request may not cause" in refusal(running.post("pipelines/toy", input=name))["message"]
    assert secret.read_text() == "the secret"  # the rest of the process is not confined


def test_a_plugins_preprocessor_confines_a_built_in_pipeline(secret, tiny_llama):
    pipe = named("reader", "text-generation", tiny_llama, preprocessor=lambda text: text.lower())
    with pipe, serving(pipe) as running:
        assert refusal(running.post("completions", model="reader", prompt=str(secret)))["param"] == "prompt"
        assert running.post("completions", model="reader", prompt="FOX", max_tokens=2).is_success


def test_a_plugin_may_vouch_for_itself(secret):
    with serving(plugin(len, confined=False)) as running:
        assert running.post("pipelines/toy", input=str(secret)).json() == {"answer": len(str(secret))}


def test_a_plugin_may_read_its_models_files_and_import_late(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "labels.txt").write_text("cat")
    (tmp_path / "late_module.py").write_text("from pathlib import Path; SIZE = len(Path(__file__).read_text())")
    monkeypatch.syspath_prepend(tmp_path)

    class Labeller(Pipeline):
        def forward(self, inputs):
            return [importlib.import_module("late_module").SIZE > 0, Path(self.model, "labels.txt").read_text()]

    with serving(Labeller(str(tmp_path / "model"))) as running:
        assert running.post(f"pipelines/{tmp_path / 'model'}", input=1).json() == [True, "cat"]


def test_an_onnx_graph_takes_lists_for_arrays(tmp_path):
    signature = "(float[n, 2] x) => (float[n, 2] y)"
    onnx.save(
        parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {signature} {{y = Neg(x)}}'), tmp_path / "a.onnx"
    )
    with named("negate", "onnx-base", tmp_path / "a.onnx") as pipe, serving(pipe) as running:
        assert running.post("pipelines/negate", input={"x": [[1, 2.5]]}).json() == {"y": [[-1, -2.5]]}
        assert refusal(running.post("pipelines/negate", input={"x": [[1], [2, 3]]}))["param"] == "input"


def test_a_result_that_is_not_json_is_the_servers_fault():
    with serving(plugin(lambda _: object())) as running:
        assert refusal(running.post("pipelines/toy", input=1), 500)["type"] == "server_error"
