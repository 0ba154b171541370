import numpy as np
import pytest

from modelyard.errors import DeviceError, ModelError
from modelyard.graphs.portable.products import round_blocks
from modelyard.graphs.precision import Target
from tests.checkpoints import CAUSAL, CORPUS, save_causal
from tests.generation.helpers import edit_weights, kl_divergence, load, random_tokens, reference_logits, streamed

IDS = random_tokens(64)
MOST_KL = {"fp16": 1e-4, "int8": 3e-3, "int4": 0.3}  # of the tiny checkpoints


def dequantize(levels, scales, bits):
    if bits == 4:
        levels = np.stack([levels & 15, levels >> 4], axis=-1).reshape(*scales.shape, -1)
    return ((levels.astype(np.float32) - (1 << bits - 1)) * scales[..., None]).reshape(len(levels), -1)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(3, 32), (5, 70), (1030, 64)], ids=str)
def test_rounding_moves_no_weight_by_more_than_a_level(bits, shape):
    weight = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    weight[1], weight[2] = 0, weight[2] * 1000
    original = weight.copy()
    levels, scales = round_blocks(weight, bits)

    restored = dequantize(levels, scales, bits)
    step = np.abs(scales).repeat(restored.shape[1] // scales.shape[1], axis=1)[:, : shape[1]]
    error = np.abs(restored[:, : shape[1]] - original)
    assert (error <= step * 1.001).all()
    assert error.sum() < 0.3 * step.sum()
    assert not restored[:, shape[1] :].any()
    np.testing.assert_allclose(np.abs(restored).max(axis=1), np.abs(original).max(axis=1), rtol=1e-6)
    np.testing.assert_array_equal(weight, original)


@pytest.mark.parametrize(
    ("target", "kernels"), [("cpu", "native"), ("cpu", "portable"), ("cuda", "portable")], indirect=["kernels"]
)
@pytest.mark.parametrize("precision", MOST_KL)
@pytest.mark.parametrize(("model_type", "settings"), [("gpt2", {"n_embd": 40}), ("qwen2", {}), ("qwen3", {})])
def test_each_precision_stays_close_on_cpu_kernels(
    tmp_path, monkeypatch, model_type, settings, precision, target, kernels
):
    monkeypatch.setattr(
        "modelyard.models.backends.onnx.graph_model.Target",
        lambda precision, _, kernels: Target(precision, target, kernels),
    )
    reference = save_causal(tmp_path, model_type, **settings)
    pipe = load(tmp_path, precision=precision, kernels=kernels)

    if kernels == "portable":
        halves = precision == "fp16" or target == "cuda"
        assert pipe.model.sessions["decoder"].inputs["past.0.key"].dtype == (np.float16 if halves else np.float32)
    expected = reference_logits(reference, IDS)
    assert kl_divergence(expected, pipe.model.logits(IDS)) < MOST_KL[precision]
    assert kl_divergence(expected, pipe.model.logits(IDS, step=3)) < MOST_KL[precision]
    assert streamed(pipe, "Once upon", max_new_tokens=8)


@pytest.mark.parametrize(
    ("precision", "intruder"), [("fp32", np.nan), ("fp16", np.nan), *((name, 1e4) for name in ("fp32", *MOST_KL))]
)
def test_one_rows_data_never_reaches_another(tmp_path, precision, intruder, kernels):
    """The neighbours are equally long, so the same kernels run and the scores must agree to the bit."""
    save_causal(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][6].fill(intruder))
    pipe = load(
        tmp_path,
        precision=precision,
        max_new_tokens=1,
        num_return_sequences=1,
        on_error="return",
        prefix_cache_mb=0,
        kernels=kernels,
    )

    def run(neighbour):
        beside = pipe([neighbour * 30, "Hi", neighbour * 3])[1]
        return beside, pipe("Hi", max_new_tokens=8)  # in the row that the neighbour has just left

    calm = run("<|user|>")
    assert all(isinstance(result, dict) for result in calm)
    assert run("<|assistant|>") == calm


@pytest.mark.filterwarnings("ignore:overflow")
def test_overflow_in_fp16_is_an_error_and_not_text(tmp_path, kernels):
    save_causal(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill(1e6))
    assert np.isfinite(load(tmp_path).model.logits(IDS)).all()
    with pytest.raises(ModelError, match="not finite"):
        load(tmp_path, precision="fp16", kernels=kernels)("Hi", max_new_tokens=2)


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_damaged_weight_is_an_error_and_not_text(tmp_path, precision, name, kernels):
    save_causal(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors[name].put(-5, np.nan))
    with pytest.raises(ModelError, match="not finite"):
        load(tmp_path, precision=precision, kernels=kernels)("Hi", max_new_tokens=1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", MOST_KL)
@pytest.mark.parametrize("model_type", CAUSAL)
def test_each_precision_stays_close_on_cuda(tmp_path, model_type, precision):
    reference = save_causal(tmp_path, model_type)
    pipe = load(tmp_path, precision=precision, device="cuda")
    assert pipe.device == "cuda:0"
    assert kl_divergence(reference_logits(reference, IDS), pipe.model.logits(IDS)) < MOST_KL[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", CAUSAL)
def test_a_growing_batch_on_cuda_picks_tokens_that_transformers_ranks_first_or_nearly(tmp_path, model_type):
    reference = save_causal(tmp_path, model_type)
    pipe = load(tmp_path, device="cuda", eos_token_id=[])
    prompts = ["Hi", *CORPUS]
    for prompt, result in zip(prompts, pipe(prompts, max_new_tokens=140, batch_size=3), strict=True):
        ids, tokens = pipe.tokenizer.encode(prompt), result["token_ids"]
        logits = reference_logits(reference, ids + tokens)[len(ids) - 1 : -1]
        assert (logits.max(axis=1) - logits[np.arange(140), tokens]).max() < 0.1


@pytest.mark.gpu
def test_fp32_is_refused_on_cuda_and_runs_on_the_cpu_under_auto(tiny_llama):
    with pytest.raises(DeviceError, match="fp16"):
        load(tiny_llama, device="cuda", precision="fp32")
    assert load(tiny_llama, device="auto", precision="fp32").device == "cpu"
