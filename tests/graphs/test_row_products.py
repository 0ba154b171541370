"""8-bit products with a scale for each row."""

import numpy as np
import onnx
import pytest

from modelyard import build_pipeline
from modelyard.config import LoadOptions
from modelyard.graphs.files import new_graph
from modelyard.graphs.portable.products import RowProducts
from modelyard.runtime.devices import Device
from modelyard.runtime.session import Session
from tests.checkpoints import CORPUS, save_causal
from tests.generation.helpers import kl_divergence, load, random_tokens, reference_logits, row_error


def product(folder, weight, bias=None):
    with new_graph(folder, "product") as graph:
        x = graph.input("x", np.float32, ["tokens", weight.shape[1]])
        x.width = weight.shape[1]
        y = RowProducts(graph)(x, weight, None if bias is None else graph.constant(bias), "weight")
        graph.output("y", y, ["tokens", len(weight)])
    session = Session(folder / "product.onnx", Device("cpu"), LoadOptions(threads=1))
    return lambda x: session.run({"x": x})[0]


def errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("depth", [7, 40, 96, 512])
def test_rows_of_any_size_keep_their_own_precision(tmp_path, depth):
    random = np.random.default_rng(depth)
    weight, x = random.standard_normal((50, depth), np.float32), random.standard_normal((9, depth), np.float32)
    x *= np.logspace(-8, 8, 9, dtype=np.float32)[:, None]
    run = product(tmp_path, weight)
    assert errors(run(x), x @ weight.T).max() < 0.025
    np.testing.assert_array_equal(run(x[2:4]), run(x)[2:4])


def test_one_huge_feature_does_not_round_the_others_away(tmp_path):
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((50, 512), np.float32), random.standard_normal((9, 512), np.float32)
    weight[:, 3], x[:, 3] = 0, 100  # unrotated, a step would be 0.8, and the error 23%
    assert errors(product(tmp_path, weight)(x), x @ weight.T).max() < 0.12


def test_the_largest_levels_do_not_saturate(tmp_path):
    weight = np.eye(32, dtype=np.float32)[:2]  # the rotation turns a single feature into 32 of full size
    np.testing.assert_allclose(product(tmp_path, weight)(weight), np.eye(2), atol=1e-5)


def test_a_row_of_zeros_gives_the_bias_and_no_rows_give_none(tmp_path):
    run = product(tmp_path, np.ones((3, 32), np.float32), bias := np.arange(3, dtype=np.float32))
    np.testing.assert_array_equal(run(np.zeros((1, 32), np.float32)), [bias])
    assert run(np.zeros((0, 32), np.float32)).shape == (0, 3)


@pytest.mark.parametrize(("small", "op"), [(True, "MatMulNBits"), (False, "MatMulIntegerToFloat")])
def test_a_portable_model_has_its_weights_once_and_an_export_keeps_them(tmp_path, monkeypatch, small, op):
    monkeypatch.setattr("modelyard.models.causal.SMALL_CHECKPOINT", 10**9 * small)
    reference, ids = save_causal(tmp_path / "source"), random_tokens(64)
    pipe = load(tmp_path / "source", precision="int8", max_new_tokens=8, kernels="portable")
    assert kl_divergence(reference_logits(reference, ids), pipe.model.logits(ids, step=1)) < 3e-3 * (
        1 if small else row_error()
    )
    pipe.export(tmp_path / "export", external_data=False)
    [graph] = (tmp_path / "export").glob("*.onnx*")
    assert op in {node.op_type for node in onnx.load(graph).graph.node}
    assert build_pipeline(model=tmp_path / "export", threads=1)(CORPUS[0]) == pipe(CORPUS[0])


@pytest.mark.real
@pytest.mark.parametrize(
    ("model", "least"), [("sentence-transformers/all-MiniLM-L6-v2", 0.998), ("google/flan-t5-small", 0.998)]
)
def test_a_quantised_encoder_stays_close(model, least):
    exact, rounded = (
        np.stack([each["text_embedding"] for each in pipe(CORPUS, normalize_embeddings=True)])
        for pipe in (
            build_pipeline("sentence-embedding", model, device="cpu", precision=name) for name in ("fp32", "int8")
        )
    )
    assert least < (exact * rounded).sum(axis=1).min() < 1 - 1e-6
