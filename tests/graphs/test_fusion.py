from collections import Counter

import onnx
import pytest

from tests.checkpoints import save_causal
from tests.generation.helpers import load

LLAMA_LAYER = {
    "product": 5,
    "GroupQueryAttention": 1,
    "SkipSimplifiedLayerNormalization": 2,
    "QuickGelu": 1,
    "Mul": 1,
    "Gather": 2,  # into attention's padded layout, and out of it
    "Flatten": 1,
}
LAYERS = {
    "gpt2": {
        "product": 4,
        "GroupQueryAttention": 1,
        "Add": 2,  # on a CPU, SkipLayerNormalization is slower than the two nodes
        "LayerNormalization": 2,
        "FastGelu": 1,
        "Gather": 2,
        "Flatten": 1,
    },
    "llama": LLAMA_LAYER,
    "qwen2": LLAMA_LAYER,
    "qwen3": {**LLAMA_LAYER, "Split": 1, "Reshape": 4, "SimplifiedLayerNormalization": 2, "Gather": 4},
}


def exported_nodes(folder, model_type, layers, precision):
    save_causal(folder / "source", model_type, **{"n_layer" if model_type == "gpt2" else "num_hidden_layers": layers})
    load(folder / "source", precision=precision).export(folder / "export")
    return onnx.load(folder / "export" / "decoder.onnx", load_external_data=False).graph.node


@pytest.mark.parametrize(("precision", "product"), [("fp32", "Gemm"), ("fp16", "Gemm"), ("int8", "MatMulNBits")])
@pytest.mark.parametrize("model_type", LAYERS)
def test_a_further_layer_adds_only_fused_operators(tmp_path, model_type, precision, product):
    one, two = (
        Counter(node.op_type for node in exported_nodes(tmp_path / str(layers), model_type, layers, precision))
        for layers in (1, 2)
    )
    assert two - one == {product if op == "product" else op: count for op, count in LAYERS[model_type].items()}


def test_int4_keeps_eight_bits_for_the_head_and_for_attentions_inputs(tmp_path):
    products = [node for node in exported_nodes(tmp_path, "llama", 1, "int4") if node.op_type == "MatMulNBits"]
    assert [onnx.helper.get_node_attr_value(node, "bits") for node in products] == [8, 4, 4, 4, 4, 8]
    assert {onnx.helper.get_node_attr_value(node, "accuracy_level") for node in products} == {4}
