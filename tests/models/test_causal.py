"""The contract that every decoder-only architecture keeps, whatever its settings."""

import dataclasses
from typing import get_args

import numpy as np
import pytest

from modelyard.errors import InputError, ModelError, ModelyardWarning
from modelyard.graphs import Activation
from modelyard.registry import MODELS
from tests.checkpoints import CAUSAL, CORPUS, save_causal
from tests.generation.helpers import (
    edit_json,
    edit_weights,
    load,
    random_tokens,
    reference_logits,
    reference_model,
    reference_tokens,
    streamed,
)

PROMPTS = ["Hi", "The quick brown fox jumps over the", CORPUS[1]]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
YARN_TUNED = {**YARN, "beta_fast": 4.0, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
WINDOW = {"use_sliding_window": True, "sliding_window": 6}

VARIANTS = {
    **{name: (name, {}) for name in CAUSAL},
    **{f"{name}-tied": (name, {"tie_word_embeddings": True}) for name in ("llama", "qwen3")},
    **{f"gpt2-{kind}": ("gpt2", {"activation_function": kind}) for kind in get_args(Activation)},
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "gpt2-scaled-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-upcast": ("gpt2", {"reorder_and_upcast_attn": True}),
    "gpt2-inner-and-epsilon": ("gpt2", {"n_inner": 40, "layer_norm_epsilon": 0.1}),
    "gpt2-heads-of-10": ("gpt2", {"n_embd": 40}),
    "llama-theta": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "llama-llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "llama-attention-bias": ("llama", {"attention_bias": True}),
    "llama-mlp-bias": ("llama", {"mlp_bias": True}),
    "llama-gelu-and-epsilon": ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.1}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "llama-all-kv-heads": ("llama", {"num_key_value_heads": None}),
    "llama-heads-of-6": ("llama", {"head_dim": 6}),
    "llama-heads-of-24": ("llama", {"head_dim": 24}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "mistral-window-of-2": ("mistral", {"sliding_window": 2}),
    "qwen2-window-off": ("qwen2", {"sliding_window": 6, "max_window_layers": 0}),
    "qwen2-late-window": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3-layer-types": ("qwen3", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-bias": ("qwen3", {"attention_bias": True}),
    "qwen3-heads-of-20": ("qwen3", {"head_dim": 20}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "llama-yarn-tuned": ("llama", {"rope_parameters": YARN_TUNED}),
    "llama-yarn-factor": ("llama", {"rope_parameters": {**YARN, "attention_factor": 0.8}}),
    "gemma2-no-caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma3-untied-biased": ("gemma3_text", {"tie_word_embeddings": False, "attention_bias": True}),
    "neox-in-turn": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "neox-whole-rope": ("gpt_neox", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0}}),
    "phi3-partial-window": ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 6}),
    "smollm3-window": ("smollm3", WINDOW),
    "mixtral-window-one-expert": ("mixtral", {"sliding_window": 6, "num_experts_per_tok": 1}),
    "qwen3_moe-mixed": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "lfm2-biased-long": ("lfm2", {"conv_bias": True, "conv_L_cache": 5}),
    "qwen3_5-odd-heads": ("qwen3_5_text", {"linear_key_head_dim": 10, "linear_value_head_dim": 40}),
}

# What transformers 4 wrote, in the place of rope_parameters and layer_types.
OLD_SPELLINGS = {
    "nothing": ("llama", {}),
    "theta": ("llama", {"rope_theta": 500, "rope_scaling": None, "partial_rotary_factor": 1.0}),
    "linear": ("llama", {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "llama3-context-outside": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "original_max_position_embeddings": 16},
    ),
    "window-layers": ("qwen2", {**WINDOW, "rope_theta": 500.0, "max_window_layers": 1}),
    "window-off": ("qwen2", {"use_sliding_window": False, "sliding_window": 6, "max_window_layers": 0}),
    "biases-that-qwen2-lacks": ("qwen2", {"attention_bias": True, "mlp_bias": True}),
    "biases-that-mistral-lacks": ("mistral", {"attention_bias": True, "mlp_bias": True}),
    "bias-that-qwen3-lacks": ("qwen3", {"mlp_bias": True}),
    "yarn": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
    "neox": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
    "gemma3": (
        "gemma3_text",
        {
            "rope_local_base_freq": 90,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 2,
        },
    ),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "rope_theta": 500.0}),
}


def assert_same_logits(pipe, reference):
    ids = random_tokens(70)
    np.testing.assert_allclose(pipe.model.logits(ids), reference_logits(reference, ids), atol=2e-4)


@pytest.mark.parametrize(("model_type", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_answers_as_transformers_does(tmp_path, model_type, settings, kernels):
    reference = save_causal(tmp_path, model_type, **settings)
    pipe = load(tmp_path, max_new_tokens=12, kernels=kernels)
    assert_same_logits(pipe, reference)

    alone = [pipe(prompt) for prompt in PROMPTS]
    expected = [reference_tokens(reference, pipe.tokenizer.encode(prompt), max_new_tokens=12) for prompt in PROMPTS]
    assert [result["token_ids"] for result in alone] == expected
    assert pipe(PROMPTS) == alone
    assert "".join(streamed(pipe, PROMPTS[1])) == alone[1]["text"]


@pytest.mark.parametrize(("model_type", "settings"), OLD_SPELLINGS.values(), ids=OLD_SPELLINGS)
def test_reads_old_configs_and_what_transformers_saves_of_them(tmp_path, model_type, settings):
    save_causal(tmp_path, model_type)
    edit_json(tmp_path / "config.json", drop=["rope_parameters", "layer_types"], **settings)
    reference = reference_model(tmp_path)
    assert_same_logits(load(tmp_path), reference)

    reference.config.save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert_same_logits(load(tmp_path), reference)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_stored_head_counts_though_the_config_says_tied(tmp_path, model_type):
    reference = save_causal(tmp_path, model_type, tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_same_logits(load(tmp_path), reference)


def test_a_tied_embedding_may_be_stored_as_the_head(tmp_path):
    reference = save_causal(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    assert_same_logits(load(tmp_path), reference)


@pytest.mark.parametrize(
    ("model_type", "buffer"),
    [("gpt2", "transformer.h.0.attn.bias"), ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq")],
)
def test_buffers_that_old_checkpoints_stored_are_passed_over(tmp_path, model_type, buffer):
    reference = save_causal(tmp_path, model_type)
    edit_weights(tmp_path, lambda tensors: tensors.update({buffer: np.ones(8, np.uint8)}))
    assert_same_logits(load(tmp_path), reference)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_checkpoint_of_the_bare_stack_loads_when_tied(tmp_path, model_type):
    reference = save_causal(tmp_path, model_type, tie_word_embeddings=True)
    reference.base_model.save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path), reference)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "8 numbers each"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot choose 5 of 4"),
        ("qwen3_5_text", {"linear_value_head_dim": 16}, "config.json implies"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 500.0}}}, "full_attention"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["full_attention"]}, "1 layers of 2"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("llama", {"num_hidden_layers": 1}, "layers.1.* no place for"),
        ("llama", {"num_hidden_layers": 3}, "lack 'layers.2"),
        ("llama", {"attention_bias": True}, "lack .*q_proj.bias"),
        ("llama", {"num_key_value_heads": 4}, "config.json implies"),
        ("qwen3", {"head_dim": 16}, "config.json implies"),
        ("gpt2", {"n_head": 5}, "config.json implies"),
        ("gpt2", {"n_positions": 512}, "wpe has the shape"),
    ],
)
def test_a_setting_that_the_graph_would_not_honour_is_refused(tmp_path, model_type, settings, message):
    save_causal(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        load(tmp_path, backend="onnx")


def test_such_a_setting_runs_on_torch_if_no_option_needs_a_graph(tmp_path):
    reference = save_causal(tmp_path, hidden_act="mish")
    with pytest.warns(ModelyardWarning, match="runs on torch"):
        assert_same_logits(load(tmp_path), reference)
    with pytest.raises(ModelError, match="hidden_act"):
        load(tmp_path, precision="int8")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("lm_head.weight", None, "lack 'lm_head.weight'"),
        ("model.layers.0.mlp.up_proj.bias", (96,), "up_proj.bias.* no place for"),
        ("model.layers.0.mlp.down_proj.weight", (64, 32), r"down_proj has the shape \[64, 32\]"),
        ("model.layers.0.self_attn.k_proj.weight", (32,), r"k_proj has the shape \[32\]"),
        ("model.norm.weight", (32,), r"norm has the shape \[32\]"),
        ("model.layers.0.mlp.up_proj.weight", (1, 64), "does not match|has the shape"),
        ("model.layers.0.self_attn.o_proj.weight", (32, 64), "does not match|has the shape"),
        ("model.layers.0.self_attn.q_proj.bias", (8,), "q_proj.* has the shape"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_refused(tmp_path, name, shape, message):
    save_causal(tmp_path, "qwen2")
    edit_weights(tmp_path, lambda t: t.update({name: np.ones(shape, np.float32)}) if shape else t.pop(name))
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


NO_EFFECT = {
    "bookkeeping": "_name_or_path architectures transformers_version dtype return_dict use_cache output_hidden_states",
    "training": "initializer_range attention_dropout attn_pdrop embd_pdrop resid_pdrop pretraining_tp "
    "hidden_dropout output_router_logits router_aux_loss_coef router_jitter_noise",
    "not used by transformers' decoder": "is_decoder attn_logit_softcapping",
    "read under another name": "hidden_activation norm_eps original_max_position_embeddings",
    "other heads": "id2label label2id problem_type is_encoder_decoder summary_type summary_use_proj summary_activation "
    "summary_proj_to_labels summary_first_dropout classifier_dropout",
    "the same numbers by another route": "chunk_size_feed_forward reorder_and_upcast_attn",
    "told by the weights' shapes": "vocab_size intermediate_size n_inner moe_intermediate_size conv_L_cache "
    "linear_conv_kernel_dim block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of",
    "read as generation settings": "bos_token_id eos_token_id pad_token_id",
}


@pytest.mark.parametrize("model_type", CAUSAL)
def test_every_field_of_transformers_config_is_read_or_has_no_effect(model_type):
    from transformers import CONFIG_MAPPING

    theirs = {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
    ours = MODELS.require(model_type, "text-generation").Settings.model_fields.keys()
    assert theirs & ours
    assert theirs - ours - set(" ".join(NO_EFFECT.values()).split()) == set()


@pytest.mark.parametrize("count", [0, 257])
def test_logits_refuses_a_length_that_the_model_does_not_take(tiny_llama, count):
    with pytest.raises(InputError, match="1 to 256"):
        load(tiny_llama).model.logits([7] * count)
