"""What is particular to some decoders: two ropes, a text part, states, experts, and use as embedders."""

import json
from pathlib import Path

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ConfigError, ModelError
from modelyard.verification import verify
from tests.checkpoints import (
    CAUSAL,
    CORPUS,
    HYBRIDS,
    VISION,
    VOCABULARY_SIZE,
    randomize,
    save_causal,
    save_multimodal,
    tiny_tokenizer,
)
from tests.generation.helpers import (
    edit_json,
    edit_weights,
    kl_divergence,
    load,
    random_tokens,
    reference_logits,
    reference_model,
    reference_tokens,
)

OLDER = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
FAMILIES = [name for name in CAUSAL if name not in OLDER]
LONGROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "short_factor": np.linspace(1, 1.5, 8).tolist(),
        "long_factor": np.linspace(1, 9, 8).tolist(),
    },
}


def greedy_without_cache(reference, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(reference_logits(reference, ids)[-1].argmax()))
    return ids[-count:]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_precision_stays_close(tmp_path, model_type, kernels):
    ids = random_tokens(70)
    expected = reference_logits(save_causal(tmp_path, model_type), ids)
    for precision, most in {"fp16": 1e-3, "int8": 0.03, "int4": 0.4}.items():
        assert kl_divergence(expected, load(tmp_path, precision=precision, kernels=kernels).model.logits(ids)) < most


@pytest.mark.parametrize("model_type", FAMILIES)
def test_it_is_verified_and_exported(tmp_path, model_type):
    save_causal(tmp_path / "source", model_type)
    pipe = load(tmp_path / "source", max_new_tokens=12)
    assert verify(pipe).passed
    pipe.export(tmp_path / "export")
    assert load(tmp_path / "export")(CORPUS) == pipe(CORPUS)


def test_longrope_changes_its_factors_as_a_sequence_outgrows_the_original_context(tmp_path, kernels):
    reference = save_causal(tmp_path, "phi3", **LONGROPE)
    pipe = load(tmp_path, kernels=kernels, eos_token_id=[], max_new_tokens=16)
    for count in (32, 33):
        ids = random_tokens(count)
        np.testing.assert_allclose(pipe.model.logits(ids, step=20), reference_logits(reference, ids), atol=2e-4)
    prompts = ["Hi", CORPUS[0][:50], CORPUS[0] + CORPUS[1], CORPUS[0][:50]]
    assert 16 < len(pipe.tokenizer.encode(prompts[1])) < 32
    expected = [greedy_without_cache(reference, pipe.tokenizer.encode(prompt), 16) for prompt in prompts]
    assert [pipe(prompt)["token_ids"] for prompt in prompts] == expected
    assert [result["token_ids"] for result in pipe(prompts)] == expected


@pytest.mark.parametrize("model_type", VISION)
def test_the_text_part_of_a_multimodal_checkpoint_loads(tmp_path, model_type):
    reference, ids = save_multimodal(tmp_path / "published", model_type), random_tokens(40)
    for name, original in {"saved": True, "renamed": False}.items():
        reference.save_pretrained(tmp_path / name, save_original_format=original)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    for name in ("saved", "renamed", "published"):
        pipe = build_pipeline(model=tmp_path / name, device="cpu")
        assert (pipe.task, pipe.model.backend_kind) == ("text-generation", "graphs")
        np.testing.assert_allclose(pipe.model.logits(ids), reference_logits(reference, ids), atol=2e-4)
    assert verify(pipe).passed


def test_the_whole_models_end_tokens_and_tie_come_before_those_of_its_text_part(tmp_path):
    reference, prompt = save_multimodal(tmp_path, "gemma3"), tiny_tokenizer().encode(CORPUS[0])
    tokens = greedy_without_cache(reference, prompt, 6)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", eos_token_id=[1, tokens[-1]], text_config=text | {"tie_word_embeddings": False})
    (tmp_path / "generation_config.json").unlink()
    assert load(tmp_path)(CORPUS[0], max_new_tokens=12)["token_ids"] == tokens[: tokens.index(tokens[-1])]


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_in_stacks_give_the_same_logits(tmp_path, model_type, kernels):
    model, ids = save_causal(tmp_path / "apart", model_type).bfloat16(), random_tokens(20)
    model.save_pretrained(tmp_path / "apart")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    tiny_tokenizer().save_pretrained(tmp_path / "stacked")
    assert b"experts.gate_up_proj" in (tmp_path / "stacked" / "model.safetensors").read_bytes()
    for precision in ("fp32", "int8"):
        apart, stacked = (load(tmp_path / name, kernels=kernels, precision=precision) for name in ("apart", "stacked"))
        np.testing.assert_array_equal(stacked.model.logits(ids), apart.model.logits(ids))
    edit_json(tmp_path / "stacked" / "config.json", num_local_experts=3, num_experts=3)
    with pytest.raises(ModelError, match=r"features where config\.json implies 3"):
        load(tmp_path / "stacked", kernels=kernels)


@pytest.mark.parametrize("model_type", [*HYBRIDS, "gemma3_text"])
def test_beams_carry_their_states_and_windows(tmp_path, model_type, kernels):
    reference, options = save_causal(tmp_path, model_type), {"num_beams": 3, "max_new_tokens": 50}
    pipe = load(tmp_path, kernels=kernels)
    expected = [reference_tokens(reference, pipe.tokenizer.encode(prompt), **options) for prompt in CORPUS[:2]]
    assert [result["token_ids"] for result in pipe(CORPUS[:2], **options)] == expected


def test_drafts_that_fail_leave_a_window_whole(tmp_path, kernels):
    save_causal(tmp_path / "model", "gemma3_text")
    save_causal(tmp_path / "draft", "mistral")
    options = {"kernels": kernels, "max_new_tokens": 120, "eos_token_id": []}
    plain = load(tmp_path / "model", prompt_lookup_num_tokens=0, prefix_cache_mb=0, **options)
    for draft in (tmp_path / "draft", {"precision": "int8"}):
        pipe = load(tmp_path / "model", draft_model=draft, **options)
        assert [pipe(text) for text in CORPUS[:2] * 2] == plain(CORPUS[:2] * 2)


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_what_would_rewind_a_state_is_refused(tmp_path, tiny_llama, model_type):
    save_causal(tmp_path, model_type)
    for options in ({"draft_model": tiny_llama}, {"prefix_cache_mb": 10}):
        with pytest.raises(ConfigError, match=f"drop '{next(iter(options))}'"):
            load(tmp_path, **options)
    with pytest.raises(ConfigError, match="cannot draft"):
        load(tiny_llama, draft_model=tmp_path)


@pytest.mark.parametrize("normalised", [False, True])
def test_rounded_experts_keep_their_shares(tmp_path, kernels, normalised):
    sizes, ids = {"moe_intermediate_size": 64, "num_experts_per_tok": 1, "num_hidden_layers": 1}, random_tokens(70)
    expected = reference_logits(save_causal(tmp_path, "qwen3_moe", norm_topk_prob=normalised, **sizes), ids)
    errors = np.abs(load(tmp_path, precision="int8", kernels=kernels).model.logits(ids) - expected).mean(axis=1)
    assert np.median(errors) < 0.04


def test_a_token_reads_only_the_experts_that_it_chooses(tmp_path, kernels):
    spoiled = []
    for expert in range(4):
        save_causal(tmp_path, "mixtral", num_hidden_layers=1)
        name = f"model.layers.0.block_sparse_moe.experts.{expert}.w2.weight"
        edit_weights(tmp_path, lambda tensors, name=name: tensors[name].fill(np.nan))
        spoiled.append(np.isnan(load(tmp_path, kernels=kernels).model.logits([7])).any())
    assert sum(spoiled) == 2


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_decoder_embeds_as_in_sentence_transformers(tmp_path, model_type, kernels):
    from sentence_transformers import SentenceTransformer

    save_causal(tmp_path / "decoder", model_type, max_position_embeddings=1024)
    tokenizer = tiny_tokenizer().from_pretrained(tmp_path / "decoder", pad_token="<unk>", model_max_length=1024)
    tokenizer.chat_template = None
    (tmp_path / "decoder" / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(tmp_path / "decoder")
    reference, texts = SentenceTransformer(str(tmp_path / "decoder"), device="cpu"), ["Hi", *CORPUS, CORPUS[0] * 20]
    assert len(tokenizer.encode(texts[-1])) > 512
    reference.save(str(tmp_path / "embedder"))
    assert build_pipeline(model=tmp_path / "decoder").task == "text-generation"

    pipe = build_pipeline(model=tmp_path / "embedder", device="cpu", kernels=kernels)
    assert (pipe.task, pipe.model.kernels) == ("sentence-embedding", kernels)
    vectors = np.array([result["text_embedding"] for result in pipe(texts)])
    np.testing.assert_allclose(vectors, reference.encode(texts, batch_size=1), atol=2e-4)
    bare = build_pipeline("sentence-embedding", tmp_path / "decoder", device="cpu", kernels=kernels)
    np.testing.assert_allclose(bare(texts[1])["text_embedding"], vectors[1], atol=1e-5)
    if model_type == "qwen3":
        assert verify(pipe).passed
        pipe.export(tmp_path / "export")
        exported = build_pipeline(model=tmp_path / "export")
        np.testing.assert_allclose(exported(texts[1])["text_embedding"], vectors[1], atol=1e-4)


def test_an_embedder_that_was_trained_inside_a_chat_template_is_refused(tmp_path, tiny_llama):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(tiny_llama), device="cpu").save(str(tmp_path))
    with pytest.raises(ModelError, match="chat template"):
        build_pipeline(model=tmp_path)


def reduced(config):
    """The same keys, with smaller sizes. Whatever depends on a head's size is kept."""
    if "text_config" in config:
        return {**config, "text_config": reduced(config["text_config"])}
    size = config.get("head_dim") or config["hidden_size"] // config.get("num_attention_heads", 32)
    layers = 6
    sizes = {"hidden_size": 2 * size, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": layers}
    sizes |= {"intermediate_size": 64, "moe_intermediate_size": 32, "block_ff_dim": 64, "num_experts": 8}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "block_dim": 2 * size, "conv_dim": 2 * size}
    sizes |= {key: config[key][:layers] for key in ("layer_types", "no_rope_layers") if config.get(key)}
    sizes |= {"full_attn_idxs": [2]}
    tokens = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return config | {key: value for key, value in sizes.items() if key in config} | tokens


def assert_accepted(folder, published):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config, auto_class = reduced(published), AutoModelForCausalLM
    if vision := VISION.get(config["model_type"]):
        config["vision_config"] = config["vision_config"] | vision
        auto_class = AutoModelForImageTextToText
    folder.mkdir()
    (folder / "config.json").write_text(text := json.dumps(config))
    made = auto_class.from_config(AutoConfig.from_pretrained(folder), dtype="float32")
    randomize(made).bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(text)
    ids, reference = random_tokens(40), reference_model(folder)
    reference.set_attn_implementation("eager")
    expected = reference_logits(reference, ids)
    found = load(folder, backend="onnx").model.logits(ids)
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max(), err_msg=folder.name)


@pytest.mark.real
@pytest.mark.parametrize("name", ["EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM3-3B"])
def test_a_published_config_is_accepted(tmp_path, name):
    from huggingface_hub import hf_hub_download

    assert_accepted(tmp_path / "model", json.loads(Path(hf_hub_download(name, "config.json")).read_text("utf-8")))


def test_the_published_configs_among_the_test_data_are_accepted(tmp_path, test_data):
    if not (paths := sorted(test_data.glob("configs/models/*.json"))):
        pytest.skip("the test data has no configs/models")
    for path in paths:
        assert_accepted(tmp_path / path.stem, json.loads(path.read_text("utf-8")))


@pytest.mark.real
def test_pythia_gives_transformers_tokens():
    name = "EleutherAI/pythia-160m"
    pipe, reference = load(name, max_new_tokens=24), reference_model(name)
    expected = [reference_tokens(reference, pipe.tokenizer.encode(text), max_new_tokens=24) for text in CORPUS]
    assert [result["token_ids"] for result in pipe(CORPUS)] == expected == [pipe(text)["token_ids"] for text in CORPUS]
