import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard import ModelyardWarning, build_pipeline
from modelyard.errors import ConfigError, InputError, ModelError, PipelineError
from modelyard.pipelines.tasks.onnx_base import OnnxPipeline
from tests.onnx_files.graphs import WEIGHTS, rows, write

SCALED = "(float[n, m] x, float scale) => (float[n, m] y, float[n] total) <int64[1] one = {1}> "
SCALED += "{ y = Mul(x, scale) total = ReduceSum<keepdims = 0>(y, one) }"


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return build_pipeline(model=write(tmp_path_factory.mktemp("linear") / "linear.onnx"))


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return build_pipeline(model=write(tmp_path_factory.mktemp("scaled") / "scaled.onnx", SCALED))


@pytest.fixture
def identity(tmp_path):
    return lambda kind: build_pipeline(
        model=write(tmp_path / "m.onnx", f"({kind} x) => ({kind} y) {{y = Identity(x)}}")
    )


def runs_of(pipe, monkeypatch):
    runs, run = [], pipe.model.session.run
    monkeypatch.setattr(pipe.model.session, "run", lambda feeds: runs.append(len(feeds["x"])) or run(feeds))
    return runs


def test_every_form_of_input_gives_the_product(linear):
    x = rows(2)
    results = [linear(x), linear({"x": x}), linear({"x": x.tolist()}), linear(np.asfortranarray(x)), linear.model(x)]
    results += [*linear([x]), *linear(iter([x])), *linear.stream_generate(x), pickle.loads(pickle.dumps(linear))(x)]
    assert [{name: value.tolist() for name, value in r.items()} for r in results] == [{"y": (x @ WEIGHTS).tolist()}] * 9
    assert (linear.task, linear([])) == ("onnx-base", [])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"X": rows(1)}, "no input 'X'. Did you mean 'x'"),
        ({}, "'x' is missing"),
        (rows(1).astype(np.float64), "is float64, and needs float32"),
        (rows(1)[0], r"shape \[3\], and needs \[batch, 3\]. Add a first axis"),
        (np.zeros((1, 4), np.float32), r"shape \[1, 4\]"),
        ({"x": [[1, 2, 3], [1]]}, "not an array"),
        ({"x": [[1, 2, 1e300]]}, "does not fit in float32"),
        ({"x": None}, "needs float32 values"),
        ("text", "is not JSON"),
        ("\ud800", "is not JSON"),
    ],
)
def test_a_wrong_input_is_refused_with_the_signature(linear, value, message):
    with pytest.raises(InputError, match=message) as caught:
        linear(value)
    assert "linear.onnx(x: float32[batch, 3]) -> (y: float32[batch, 2])" in str(caught.value)


def test_one_array_is_refused_where_there_are_two_inputs(scaled):
    with pytest.raises(InputError, match="Give a mapping"):
        scaled(rows(1))


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("uint8[n]", [0, 255], [256]),
        ("uint8[n]", [], [-1]),
        ("int64[n]", [2**62], [1.5]),
        ("bool[n]", [True], [2]),
        ("string[n]", ["你好", ""], ["a", 1]),
        ("float16[?]", [0.5], [1e6]),
        ("double", 2.5, [2.5]),
        ("float[]", [[[1.0]]], ["1"]),
    ],
)
def test_plain_values_are_taken_only_if_they_fit(identity, kind, good, bad):
    pipe = identity(kind)
    assert pipe({"x": good})["y"].tolist() == good
    with pytest.raises(InputError):
        pipe({"x": bad})


def test_text_is_json_unless_the_graph_takes_text(linear, identity):
    assert [linear(text)["y"].tolist() for text in ('{"x": [[1, 0, 0]]}', "[[1, 0, 0]]")] == [[[0, 1]]] * 2
    assert identity("string")("[1]")["y"].tolist() == "[1]"


def test_sequences_pass_through(identity):
    pipe = identity("seq(float[n])")
    assert "x: sequence(float32)" in str(pipe.model.signature)
    assert [[a.tolist() for a in r["y"]] for r in pipe([{"x": [rows(1)[0]]}] * 2)] == [rows(1).tolist()] * 2


def test_an_input_with_a_stored_value_is_optional(tmp_path):
    text = "(float[n] x, float[1] b) => (float[n] y) <float[1] b = {2}> { y = Add(x, b) }"
    pipe = build_pipeline(model=write(tmp_path / "m.onnx", text))
    assert [pipe(given)["y"].tolist() for given in (np.float32([1]), {"x": [1], "b": [5]})] == [[3], [6]]


def test_a_list_runs_in_batches(linear, monkeypatch):
    runs, items = runs_of(linear, monkeypatch), [rows(1, seed) for seed in range(7)]
    results = linear(items, batch_size=3)
    assert runs == [3, 3, 1]
    assert [result["y"].tolist() for result in results] == [(x @ WEIGHTS).tolist() for x in items]
    linear(items[:2])
    assert runs[3:] == [1, 1]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2)), max_size=12), st.integers(1, 5))
def test_batches_equal_single_calls(scaled, sizes, batch_size):
    items = [{"x": rows(n, seed)[:, :width], "scale": scale} for seed, (n, width, scale) in enumerate(sizes)]
    np.testing.assert_equal(scaled(items, batch_size=batch_size), [scaled(item) for item in items])


def test_a_bad_item_fails_alone(linear):
    good, bad = linear([rows(1), rows(1)[0]], batch_size=2, on_error="return")
    assert (good["y"].shape, type(bad), bad.index) == ((1, 2), InputError, 1)


@pytest.mark.parametrize(
    "text",
    [
        "(float[1, 3] x) => (float[1, 2] y) { y = MatMul(x, w) }",
        "(float[n, 3] x) => (float[3] y) <int64[1] a = {0}> { y = ReduceSum<keepdims = 0>(x, a) }",
        "(float[n, 3] x) => (float[m] y) <int64[1] a = {-1}> { y = Reshape(x, a) }",
    ],
)
def test_a_graph_without_rows_warns_and_runs_items_alone(tmp_path, text):
    pipe, items = build_pipeline(model=write(tmp_path / "m.onnx", text)), [rows(1, seed) for seed in range(3)]
    with pytest.warns(ModelyardWarning, match="batch_size has no effect on m.onnx"):
        results = pipe(items, batch_size=3)
    np.testing.assert_equal(results, pipe(items))


def test_a_classifiers_maps_are_split_by_row(tmp_path, monkeypatch):
    text = "(float[n, 3] x) => (seq(map(string, float)) p) "
    text += '{ p = ai.onnx.ml.ZipMap<classlabels_strings = ["a","b","c"]>(x) }'
    path = write(tmp_path / "m.onnx", text)
    model = onnx.load(path)
    model.graph.output[0].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    pipe = build_pipeline(model=path)
    runs, items = runs_of(pipe, monkeypatch), [rows(1, 0), rows(1, 1)]
    assert pipe(items, batch_size=2) == [{"p": [dict(zip("abc", x[0], strict=True))]} for x in items]
    assert runs == [2]


def test_a_lone_call_honours_defaults_hooks_and_closing(tmp_path):
    class Summing(OnnxPipeline):
        def postprocess(self, outputs):
            return outputs["y"].sum()

    path = write(tmp_path / "m.onnx")
    assert Summing(path)(rows(1)) == (rows(1) @ WEIGHTS).sum()
    assert isinstance(build_pipeline(model=path, on_error="return")({}), InputError)
    with build_pipeline(model=path) as pipe:
        pipe(rows(1))
    with pytest.raises(PipelineError, match="closed"):
        pipe(rows(1))


def test_a_preprocessor_comes_before_the_check(tmp_path):
    pipe = build_pipeline(model=write(tmp_path / "m.onnx"), preprocessor=lambda text: {"x": [[len(text), 0, 0]]})
    assert pipe("four")["y"].tolist() == [[0, 4]]


def test_the_optimiser_is_on_unless_the_user_says_otherwise(tmp_path):
    path = write(tmp_path / "m.onnx")
    pipes = [
        build_pipeline(model=path, session_options=o) for o in ({}, {"graph_optimization_level": "ORT_DISABLE_ALL"})
    ]
    levels = [pipe.model.session._session.get_session_options().graph_optimization_level.name for pipe in pipes]
    assert levels == ["ORT_ENABLE_ALL", "ORT_DISABLE_ALL"]


@pytest.mark.parametrize("key", [{"precision": "int8"}, {"backend": "torch"}, {"world_size": 2}, {"revision": "main"}])
def test_load_keys_that_cannot_apply_are_refused(tmp_path, key):
    with pytest.raises(ConfigError, match=next(iter(key))):
        build_pipeline(model=write(tmp_path / "m.onnx"), **key)


def test_it_needs_a_model_and_has_nothing_to_export(linear, tmp_path):
    with pytest.raises(ConfigError, match="needs a model"):
        build_pipeline("onnx-base")
    with pytest.raises(ModelError, match="save_pretrained"):
        linear.export(tmp_path / "out")


@pytest.mark.real
def test_the_ready_config_runs():
    pipe = build_pipeline(config=Path(__file__).parents[2] / "configs" / "onnx-base.yaml")
    result = pipe({"input_ids": [[101, 7592, 102]], "attention_mask": [[1, 1, 1]], "token_type_ids": [[0, 0, 0]]})
    assert result["last_hidden_state"].shape == (1, 3, 384)
