import pytest

from modelyard.errors import InputError, ModelError
from tests.encoder_checkpoints import (
    FEATURES,
    SENTENCES,
    assert_close,
    assert_same_states,
    load,
    random_rows,
    reference_states,
    save_bert,
    write_json,
)
from tests.generation.helpers import edit_json, edit_weights


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hidden_act": "relu", "layer_norm_eps": 0.01},
        {"hidden_act": "gelu_new", "type_vocab_size": 1},
        {"hidden_size": 15, "num_attention_heads": 3, "max_position_embeddings": 150},
        {"auto_class": "AutoModelForMaskedLM"},
        {"auto_class": "AutoModelForPreTraining"},
        {"auto_class": "AutoModelForSequenceClassification"},
        {"auto_class": "AutoModelForQuestionAnswering"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*leaves its head out")
def test_encodes_as_transformers_does(tmp_path, settings, kernels):
    reference = save_bert(tmp_path, **settings)
    assert_same_states(load(FEATURES, tmp_path, kernels=kernels), reference)


def test_norms_may_have_tensorflows_names(tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)

    reference = save_bert(tmp_path, "AutoModelForPreTraining")
    edit_weights(tmp_path, rename)
    assert_same_states(load(FEATURES, tmp_path), reference)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"num_attention_heads": 5}, "config.json implies"),
        ({"max_position_embeddings": 1024}, "1024 rows"),
        ({"vocab_size": 1024}, "1024 rows"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_hidden_layers": 1}, "no place for"),
    ],
)
def test_a_setting_that_the_graph_would_not_honour_is_refused(tmp_path, settings, message):
    save_bert(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        load(FEATURES, tmp_path, backend="onnx")


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "fp16", 0.02),
        ("cpu", "int8", 0.1),
        pytest.param("cuda", "fp16", 0.03, marks=pytest.mark.gpu),
        pytest.param("cuda", "int8", 0.1, marks=pytest.mark.gpu),
    ],
)
def test_a_lower_precision_stays_close(tmp_path, device, precision, tolerance):
    reference, rows = save_bert(tmp_path), random_rows(3, 40)
    for row, states in zip(rows, load(FEATURES, tmp_path, precision=precision, device=device).model(rows), strict=True):
        assert_close(states, reference_states(reference, row), tolerance)


@pytest.mark.parametrize("positions", [16, 600])
@pytest.mark.parametrize("task", [FEATURES, SENTENCES])
def test_the_limit_is_its_positions(tmp_path, task, positions):
    save_bert(tmp_path, max_position_embeddings=positions)
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 1e30})
    pipe = load(task, tmp_path)
    cut, whole = pipe("the " * 700, truncation=True), pipe("the " * (positions - 2))
    assert_close(cut["text_embedding"], whole["text_embedding"], 1e-5)
    with pytest.raises(InputError, match=rf"limit is {positions}\. Pass truncation=True to cut it\.$"):
        pipe("the " * (positions - 1))
