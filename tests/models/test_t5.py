import numpy as np
import onnx
import pytest

from modelyard.errors import ModelError
from modelyard.models.architectures.t5 import distance_buckets
from tests.encoder_checkpoints import (
    FEATURES,
    TEXT2TEXT,
    TEXTS,
    V1_1,
    assert_close,
    assert_same_states,
    load,
    random_rows,
    reference_logits,
    reference_states,
    reference_tokens,
    save_t5,
)
from tests.generation.helpers import edit_json, edit_weights, kl_divergence, row_error

VARIANTS = {
    "t5": {},
    "v1.1": V1_1,
    "mt5": {"model_type": "mt5", "own_head": True},
    "mt5, tied": {"model_type": "mt5"},
    "gated and tied": {"feed_forward_proj": "gated-silu"},
    "plain and untied": {"feed_forward_proj": "gelu", "tie_word_embeddings": False},
    "a head of its own, though tied": {"own_head": True},
    "deeper decoder": {"num_layers": 1, "num_decoder_layers": 3},
    "deeper encoder": {"num_layers": 3, "num_decoder_layers": 1},
    "odd heads": {"d_kv": 5, "num_heads": 3},
    "other buckets": {"relative_attention_num_buckets": 10, "relative_attention_max_distance": 20},
    "epsilon": {"layer_norm_epsilon": 0.01},
}
DERIVED_KEYS = ("dense_act_fn", "is_gated_act", "scale_decoder_outputs", "num_decoder_layers")
SOURCES, TARGETS = random_rows(1, 150, 9), random_rows(140, 2, 11)


def assert_same_logits(pipe, reference):
    for source, ids, logits in zip(SOURCES, TARGETS, pipe.model.batch_logits(TARGETS, SOURCES), strict=True):
        assert_close(logits, reference_logits(reference, source, ids))


def mean_kl(pipe, reference):
    expected = [reference_logits(reference, source, ids) for source, ids in zip(SOURCES, TARGETS, strict=True)]
    return kl_divergence(np.concatenate(expected), np.concatenate(pipe.model.batch_logits(TARGETS, SOURCES)))


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_answers_as_transformers_does(tmp_path, settings, kernels):
    reference = save_t5(tmp_path, **settings)
    assert_same_states(load(FEATURES, tmp_path, kernels=kernels), reference)
    pipe = load(TEXT2TEXT, tmp_path, kernels=kernels)
    assert_same_logits(pipe, reference)
    for options in ({"max_new_tokens": 8}, {"max_new_tokens": 8, "num_beams": 4}):
        # transformers sizes its cache by the encoder's depth, and fails on a deeper decoder.
        expected = reference_tokens(reference, pipe.tokenizer.encode(TEXTS[1]), use_cache=False, **options)
        assert pipe(TEXTS[1], **options)["token_ids"] == expected


@pytest.mark.parametrize("variant", ["t5", "v1.1", "mt5"])
def test_reads_configs_from_before_transformers_5(tmp_path, variant):
    reference = save_t5(tmp_path, **VARIANTS[variant])
    untied = {} if variant == "t5" else {"tie_word_embeddings": False}
    edit_json(tmp_path / "config.json", drop=(*DERIVED_KEYS, "tie_word_embeddings"), **untied)
    (tmp_path / "generation_config.json").unlink()
    assert_same_logits(load(TEXT2TEXT, tmp_path), reference)


@pytest.mark.parametrize("name", ["encoder.embed_tokens", "decoder.embed_tokens", "lm_head"])
def test_a_tied_table_may_be_stored_under_any_of_its_names(tmp_path, name):
    reference = save_t5(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({f"{name}.weight": tensors.pop("shared.weight")}))
    assert_same_logits(load(TEXT2TEXT, tmp_path), reference)
    assert_same_states(load(FEATURES, tmp_path), reference)


@pytest.mark.parametrize("causal", [False, True])
def test_every_distance_gets_transformers_bucket(causal):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-1100, 1101)
    # Where a reach such as 81 puts a distance on a bucket's very edge, torch's answer depends on the processor.
    for count in (4, 8, 10, 16, 31, 32, 48, 64, 128):
        for reach in (83, 100, 128, 256, 512, 1024):
            expected = T5Attention._relative_position_bucket(torch.tensor(offsets), not causal, count, reach)
            assert distance_buckets(offsets, count, reach, causal=causal).tolist() == expected.tolist(), (count, reach)


@pytest.mark.parametrize("model_type", ["t5", "mt5"])
def test_an_encoder_only_checkpoint_encodes_and_does_not_generate(tmp_path, model_type):
    reference = save_t5(tmp_path, model_type, auto_class="AutoModelForTextEncoding")
    assert_same_states(load(FEATURES, tmp_path), reference)
    with pytest.raises(ModelError, match="only an encoder"):
        load(TEXT2TEXT, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dense_act_fn": "mish"}, "dense_act_fn"),
        ({"is_decoder": True}, "is_decoder"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_heads": 2}, "config.json implies"),
        ({"num_layers": 1}, "no place for"),
        ({"num_decoder_layers": 3}, "lack"),
        ({"tie_word_embeddings": False}, "lm_head"),
        ({"relative_attention_max_distance": 16}, "relative_attention_max_distance"),
        ({"relative_attention_num_buckets": 64}, "relative_attention_bias"),
        ({"vocab_size": None}, "vocab_size"),
    ],
)
def test_a_setting_that_the_graph_would_not_honour_is_refused(tmp_path, settings, message):
    save_t5(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        load(TEXT2TEXT, tmp_path, backend="onnx")


@pytest.mark.parametrize(("precision", "most_kl"), [("fp16", 1e-4), ("int8", 1e-3), ("int4", 0.1)])
def test_a_lower_precision_stays_close(tmp_path, precision, most_kl, kernels):
    reference = save_t5(tmp_path, **V1_1)
    pipe = load(TEXT2TEXT, tmp_path, precision=precision, kernels=kernels)
    assert (
        1e-9
        < abs(mean_kl(pipe, reference))
        < most_kl * (row_error() ** 2 if (kernels, precision) == ("portable", "int8") else 1)
    )
    assert pipe(TEXTS[0], max_new_tokens=3, num_beams=2)["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
def test_one_rows_data_does_not_set_anothers_scale(tmp_path, precision, kernels):
    save_t5(tmp_path, **V1_1)
    edit_weights(tmp_path, lambda tensors: tensors["shared.weight"][255, :1].fill(1000))
    model, row = load(TEXT2TEXT, tmp_path, precision=precision, kernels=kernels).model, [0, 5, 6]
    quiet, loud = (model.batch_logits([row, other], [row, other])[0] for other in ([7] * 20, [255] * 20))
    assert_close(quiet, loud, 0)


def save_overflowing(folder):
    """Each sublayer adds far more to the residual stream than fp16 can hold, from weights that it can."""
    import torch

    reference = save_t5(folder, **V1_1)
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            if name.endswith((".o.weight", ".wo.weight")):
                parameter *= 50_000
            elif name.endswith((".wi_0.weight", ".wi_1.weight")):
                parameter *= 300
        stream = reference.encoder(torch.tensor(SOURCES[2:]), output_hidden_states=True).hidden_states[1]
    assert stream.abs().max() > 65_504
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_works_where_the_residual_stream_passes_its_range(tmp_path, device):
    reference = save_overflowing(tmp_path)
    assert mean_kl(load(TEXT2TEXT, tmp_path, precision="fp16", device=device), reference) < 1e-3
    [states] = load(FEATURES, tmp_path, precision="fp16", device=device).model(SOURCES[2:])
    assert_close(states, reference_states(reference, SOURCES[2]), 0.05)


@pytest.mark.parametrize("settings", [{}, V1_1], ids=["plain", "gated"])
@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_an_fp16_graph_types_its_residual_path_as_fp32(tmp_path, settings, name):
    """A CPU runs most fp16 operators in fp32, so only the types show what a GPU would do."""
    save_t5(tmp_path / "source", **settings)
    load(TEXT2TEXT, tmp_path / "source", precision="fp16").export(tmp_path / "export")
    graph = onnx.load(tmp_path / "export" / f"{name}.onnx").graph
    weights = {tensor.name: tensor.data_type for tensor in graph.initializer}
    producers = {output: node for node in graph.node for output in node.output}

    def is_fp32(value):
        if value in weights:
            return weights[value] == onnx.TensorProto.FLOAT
        node = producers[value]
        if node.op_type == "Cast":
            return node.attribute[0].i == onnx.TensorProto.FLOAT
        return is_fp32(node.input[1 if node.op_type == "Gemm" else 0])

    norms = [node for node in graph.node if node.op_type.startswith("Skip")]
    assert len(norms) == {"encoder": 4, "decoder": 6}[name]
    for norm in norms:
        added = producers[norm.input[1]]
        assert added.op_type == "Gemm"  # with no cast between it and the stream
        assert all(map(is_fp32, [*norm.input, *added.input]))
    assert all(is_fp32(node.input[0]) for node in graph.node if node.op_type in ("FastGelu", "Relu"))
    assert onnx.TensorProto.FLOAT16 in weights.values()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])  # the others refuse such weights as they load
@pytest.mark.parametrize("layer", ["encoder.block.0.layer.1", "decoder.block.0.layer.2"])
def test_nan_is_an_error_and_never_text(tmp_path, precision, layer):
    save_t5(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors[f"{layer}.DenseReluDense.wo.weight"][0, :1].fill(np.nan))
    pipe = load(TEXT2TEXT, tmp_path, precision=precision, max_new_tokens=4)
    for options in ({}, {"num_beams": 2}, {"temperature": 1.0}):
        with pytest.raises(ModelError, match="not finite"):
            pipe("Hello", **options)
    with pytest.raises(ModelError, match="not finite"):
        next(pipe.stream_generate("Hello"))
    assert pipe.model.engine.active == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "most_kl"), [("fp16", 1e-3), ("int8", 2e-3), ("int4", 0.2)])
def test_generates_on_a_gpu(tmp_path, precision, most_kl):
    reference = save_t5(tmp_path, **V1_1)
    pipe = load(TEXT2TEXT, tmp_path, precision=precision, device="cuda")
    assert mean_kl(pipe, reference) < most_kl
    results = pipe(TEXTS, min_new_tokens=6, max_new_tokens=6, num_beams=3)
    assert [len(result["token_ids"]) for result in results] == [6] * len(TEXTS)


@pytest.mark.gpu
def test_encodes_on_a_gpu_in_fp32(tmp_path):
    reference = save_t5(tmp_path)
    states = load(FEATURES, tmp_path, precision="fp32", device="cuda").model(SOURCES)
    assert_close(np.concatenate(states), np.concatenate([reference_states(reference, row) for row in SOURCES]), 1e-3)
