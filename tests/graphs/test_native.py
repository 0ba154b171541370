"""Native graphs: what is fused and how it is stored, that they agree with portable ones, and when they are chosen."""

import uuid
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest

from modelyard import build_pipeline, kernels
from modelyard.errors import ConfigError, DeviceError, ModelError
from modelyard.graphs import Heads, Linear, Rotary
from modelyard.graphs.native.packing import Format, exact_format
from modelyard.kernels import VARIABLE, Support, support
from modelyard.models import CausalModel, EncoderModel, Settings
from tests.checkpoints import CAUSAL, CORPUS, save_causal
from tests.encoder_checkpoints import FEATURES, TEXT2TEXT, V1_1, random_rows, save_bert, save_t5, write_json
from tests.encoder_checkpoints import load as load_task
from tests.generation.helpers import edit_weights, kl_divergence, load, random_tokens, reference_logits

pytestmark = pytest.mark.skipif(not support().library, reason=support().reason)

PRECISIONS = ["fp32", "fp16", "int8", "int4"]
PRODUCT, ATTENTION = 0, 2  # in a table of steps


def steps_of(model):
    """The rows of every Steps node's table, and how many nodes there are in all."""
    graph = onnx.load(model._graph_folder / "decoder.onnx").graph
    tables = [onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name.startswith("steps")]
    return np.vstack(tables), len(graph.node)


def formats_of(model):
    return [Format(row[10]) for row in steps_of(model)[0] if row[0] == PRODUCT]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2"])
def test_a_layer_is_four_products_and_attention(tmp_path, model_type, precision):
    found = []
    for layers in (1, 2):
        key = "n_layer" if model_type == "gpt2" else "num_hidden_layers"
        save_causal(tmp_path / str(layers), model_type, **{key: layers})
        found.append(steps_of(load(tmp_path / str(layers), precision=precision).model))
    (few, nodes), (more, more_nodes) = found
    assert Counter(more[:, 0]) - Counter(few[:, 0]) == {PRODUCT: 4, ATTENTION: 1}
    assert more_nodes == nodes


def test_int4_keeps_eight_bits_where_a_few_inputs_dwarf_the_rest(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3] *= 30
        tensors["model.layers.1.mlp.down_proj.weight"][:, 3] /= 30

    reference, ids = save_causal(tmp_path), random_tokens(64)
    edit_weights(tmp_path, enlarge)
    model = load(tmp_path, precision="int4").model
    assert [format.name[3] for format in formats_of(model)] == list("844484488")
    assert kl_divergence(reference_logits(reference, ids), model.logits(ids)) < 0.1


@pytest.mark.parametrize(("dtype", "format"), [(ml_dtypes.bfloat16, Format.BF16), (np.float16, Format.FP16)])
def test_under_fp32_a_matrix_has_16_bits_only_if_that_loses_nothing(tmp_path, dtype, format):
    def shorten(tensors):
        tensors.update({name: array.astype(dtype).astype(np.float32) for name, array in tensors.items()})
        tensors["lm_head.weight"][-1, -1] *= 1 + 2**-20

    save_causal(tmp_path, num_hidden_layers=1)
    edit_weights(tmp_path, shorten)
    model, ids = load(tmp_path).model, random_tokens(20)
    assert formats_of(model) == [format] * 4 + [Format.FP32]
    np.testing.assert_allclose(model.logits(ids), load(tmp_path, kernels="portable").model.logits(ids), atol=2e-5)
    assert formats_of(load(tmp_path, precision="fp16").model) == [Format.FP16] * 5


@pytest.mark.parametrize("value", [1e5 + 1, 2**-30 * (1 + 2**-10), np.nan])
def test_a_weight_beyond_both_short_types_keeps_32_bits(value):
    assert exact_format(np.array([[1, value]], np.float32)) is Format.FP32


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model_type", CAUSAL)
def test_logits_have_the_same_bits_alone_in_steps_and_in_a_batch(tmp_path, model_type, precision):
    save_causal(tmp_path, model_type)
    model, ids = load(tmp_path, precision=precision, threads=2).model, random_tokens(90)
    alone = model.logits(ids)
    for step in (1, 5, 17):
        np.testing.assert_array_equal(model.logits(ids, step=step), alone)
    rows = [random_tokens(7, 1), ids, random_tokens(200, 2)]
    np.testing.assert_array_equal(model.batch_logits(rows, [None] * 3, step=33)[1], alone)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_generation_sees_the_same_bits_with_drafts_neighbours_and_a_reused_prefix(tiny_llama, precision, monkeypatch):
    from modelyard.generation.sampling import Sampling

    seen, advance = {}, Sampling.advance

    def recording(self, logits):
        assert seen.setdefault(tuple(self.live[0]), logits.tobytes()) == logits.tobytes()
        return advance(self, logits)

    monkeypatch.setattr(Sampling, "advance", recording)
    prompts = [CORPUS[0] * 2 + text for text in CORPUS]
    options = {"precision": precision, "max_new_tokens": 24, "eos_token_id": []}
    plain = load(tiny_llama, prefix_cache_mb=0, prompt_lookup_num_tokens=0, **options)
    expected = [plain(prompt) for prompt in prompts]
    eager = load(tiny_llama, draft_model={"precision": "int8"}, **options)
    assert [eager(prompt) for prompt in prompts] == eager(prompts) == expected
    assert len(seen) == 24 * len(prompts)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_encoders_and_their_decoders_have_the_same_bits_in_any_batch(tmp_path, precision):
    save_bert(tmp_path / "bert")
    save_t5(tmp_path / "t5", **V1_1)
    rows = random_rows(40, 3, 150)
    bert = load_task(FEATURES, tmp_path / "bert", precision=precision).model
    np.testing.assert_array_equal(bert(rows)[0], bert(rows[:1])[0])
    t5 = load_task(TEXT2TEXT, tmp_path / "t5", precision=precision).model
    np.testing.assert_array_equal(t5.batch_logits(rows, rows)[0], t5.logits(rows[0], rows[0], step=1))


class Anything(Settings):
    max_position_embeddings: int = 256


def custom(folder, forward, base, **options):
    """A model with the tiny Llama's first layer for its weights, and `forward` between embedding and head."""

    def body(self, g, tokens):
        x = forward(g.at("layers.0"), g.embed(tokens, "embed_tokens"))
        return g.head(x, "lm_head") if base is CausalModel else x

    members = {
        "Settings": Anything,
        "weights_prefix": "model.",
        "unused_weights": ("*",),
        "build": body,
        "encode": body,
    }
    return type(f"Custom{uuid.uuid4().hex}", (base,), members)(folder, device="cpu", threads=1, **options)


def outputs(model):
    rows = [random_tokens(length, length) for length in (37, 5)]
    return np.concatenate(model(rows) if isinstance(model, EncoderModel) else model.batch_logits(rows, [None] * 2, 9))


def attend(g, x, **scoring):
    if scoring.pop("biased", False):
        scoring["bias"] = g.distance_bias(np.random.default_rng(0).normal(size=(9, 4)))
    qkv = g.linear(x, *(f"self_attn.{name}_proj" for name in "qkv"))
    return g.attention(qkv * 10, heads=Heads(4, 16, 2), **scoring)


ROTARY = Rotary(Rotary.base_frequencies(100, 16), 256)
SCORINGS = [{}, {"rotary": ROTARY}, {"window": 4}, {"soft_cap": 0.7}, {"biased": True}]


@pytest.mark.parametrize("base", [CausalModel, EncoderModel])
@pytest.mark.parametrize("scoring", [*SCORINGS, {key: each[key] for each in SCORINGS for key in each}], ids=" ".join)
def test_both_kinds_of_graph_attend_alike(tiny_llama, base, scoring):
    native, portable = (
        outputs(custom(tiny_llama, lambda g, x: attend(g, x, **scoring), base, kernels=kind))
        for kind in ("native", "portable")
    )
    np.testing.assert_allclose(native, portable, atol=2e-4)
    plain = outputs(custom(tiny_llama, attend, base))
    assert (np.abs(native - plain).max() > 0.01) == bool(scoring)


def project(g, x, name="q"):
    return g.linear(x, f"self_attn.{name}_proj")


def twice_read(g, x):
    normed = g.rms_norm(x, "input_layernorm", 0.1)
    y = project(g, normed)
    return g.activation(y, "gelu") * y + normed


ONE_OUTPUT = Linear("one", np.linspace(-1, 1, 64, dtype=np.float32)[None])
UNUSUAL = {
    "values that are read twice": twice_read,
    "two activations": lambda g, x: g.activation(g.activation(project(g, x), "silu"), "relu"),
    "an activation after a residual": lambda g, x: g.activation(x + project(g, x), "silu"),
    "both sides activated": lambda g, x: g.activation(project(g, x), "relu") * g.activation(project(g, x, "o"), "gelu"),
    "a gate on another input": lambda g, x: g.activation(project(g, x), "relu") * project(g, x * 2, "o"),
    "three factors": lambda g, x: project(g, x) * project(g, x, "o") * project(g, x),
    "an activation after a gate": lambda g, x: g.activation(project(g, x) * project(g, x, "o"), "gelu"),
    "two residuals": lambda g, x: x + project(g, x) + x,
    "a sum that broadcasts": lambda g, x: project(g, x) + g.op("Tanh", g.constant(np.ones(64))),
    "a product that broadcasts": lambda g, x: project(g, g.constant(np.ones((1, 64)))) + x + project(g, x),
    "a sum with a mean": lambda g, x: x + project(g, g.op("ReduceMean", x, g.constant(np.array([0])))),
    "a sum with one feature": lambda g, x: g.op("Add", x, g.linear(x, ONE_OUTPUT)),
    "a bare QuickGelu": lambda g, x: g.op("com.microsoft:QuickGelu", project(g, x)),
}


@pytest.mark.parametrize("forward", UNUSUAL.values(), ids=UNUSUAL)
def test_fusion_changes_no_forward_pass(tiny_llama, forward):
    native, portable = (outputs(custom(tiny_llama, forward, EncoderModel, kernels=k)) for k in ("native", "portable"))
    np.testing.assert_allclose(native, portable, atol=1e-5)


def test_int4_takes_a_gate_that_broadcasts(tiny_llama):
    def forward(g, x):
        normed = g.rms_norm(x, "input_layernorm", 0.1)
        return project(g, g.op("Mul", project(g, normed), g.activation(g.linear(normed, ONE_OUTPUT), "silu")), "o")

    exact, rounded = (outputs(custom(tiny_llama, forward, CausalModel, precision=name)) for name in ("fp32", "int4"))
    assert np.linalg.norm(rounded - exact) < 0.3 * np.linalg.norm(exact)


def test_a_library_that_does_not_load_is_the_reason_for_a_portable_graph(tmp_path, monkeypatch):
    (tmp_path / support().library.name).write_text("not a library")
    monkeypatch.setattr(kernels, "LIBRARIES", tmp_path)
    found = kernels._support.__wrapped__("")
    assert (found.library, "do not load" in found.reason) == (None, True)


def test_a_graph_that_the_runtime_saves_is_portable(tiny_llama, tmp_path):
    saving = {"optimized_model_filepath": str(tmp_path / "saved.onnx")}
    assert load(tiny_llama, session_options=saving).model.kernels == "portable"


def test_only_auto_falls_back_for_a_bias_that_kernels_cannot_apply(tiny_llama):
    def forward(g, x):
        return attend(g, x, bias=g.distance_bias(np.ones((3, 4))) * 2)

    assert custom(tiny_llama, forward, CausalModel).kernels == "portable"
    with pytest.raises(ModelError, match=r"kernels='native'.*distance_bias"):
        custom(tiny_llama, forward, CausalModel, kernels="native")


def test_only_auto_falls_back_on_a_processor_with_no_kernels(tiny_llama, monkeypatch):
    assert load(tiny_llama).model.kernels == "native"
    monkeypatch.setattr("modelyard.kernels.support", lambda: Support("portable", None, "this processor lacks AVX2"))
    assert load(tiny_llama).model.kernels == "portable"
    with pytest.raises(DeviceError, match="lacks AVX2"):
        load(tiny_llama, kernels="native")


def test_another_provider_gets_the_portable_graph(tiny_llama):
    from modelyard.config import LoadOptions
    from modelyard.models.backends.onnx.graph_model import choose_kernels
    from modelyard.runtime.devices import CPU, Device

    assert load(tiny_llama, providers=["CPUExecutionProvider"]).model.kernels == "native"
    assert choose_kernels(LoadOptions(providers=["CoreMLExecutionProvider"]), CPU, exported=False) == "portable"
    assert choose_kernels(LoadOptions(), Device("cuda"), exported=False) == "portable"


def test_an_export_is_portable(tiny_llama, tmp_path):
    pipe = load(tiny_llama, max_new_tokens=8)
    pipe.export(tmp_path)
    assert {node.domain for node in onnx.load(tmp_path / "decoder.onnx").graph.node} == {"", "com.microsoft"}
    again = build_pipeline(model=tmp_path)
    assert (again.model.kernels, again(CORPUS[0])) == ("portable", pipe(CORPUS[0]))
    with pytest.raises(DeviceError, match="export holds portable graphs"):
        build_pipeline(model=tmp_path, kernels="native")


def test_an_instruction_set_that_the_processor_lacks_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setenv(VARIABLE, "neon" if support().name != "neon" else "avx2")
    with pytest.raises(ConfigError, match="this processor runs"):
        load(tiny_llama)


def test_a_folder_cannot_choose_the_kernels(tmp_path):
    save_causal(tmp_path)
    write_json(tmp_path / "configuration.json", {"task": "text-generation", "model": {"kernels": "portable"}})
    assert load(tmp_path).model.kernels == "native"
