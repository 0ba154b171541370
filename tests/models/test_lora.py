"""Adapters that peft made give peft's answers."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from modelyard import build_pipeline
from modelyard.errors import ConfigError, HubError, ModelError
from modelyard.runtime import graph_cache
from modelyard.verification import verify
from tests.adapters import save_adapter
from tests.checkpoints import VOCABULARY_SIZE, save_causal, save_multimodal, tiny_tokenizer
from tests.encoder_checkpoints import dense, save_bert, save_sentence_files, save_t5
from tests.generation.helpers import edit_json, reference_model
from tests.headed_checkpoints import ANSWER, CLASSIFY, FILL, HEADS, TAG, reference_output, save_headed
from tests.isolation import run_python
from tests.single_file.whispers import save_whisper, sound

TEXT = "Once upon a time there was"
PROMPT = tiny_tokenizer().encode(TEXT)
ATTENTION = ["q_proj", "v_proj"]


def load(model, **keys):
    return build_pipeline(model=model, device="cpu", threads=1, **keys)


def ours(pipe):
    return pipe(TEXT, max_new_tokens=12, min_new_tokens=12)["token_ids"]


def theirs(model, prompt=PROMPT):
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    return model.generate(input_ids=torch.tensor([prompt]), **options)[0, -12:].tolist()


def assert_same_logits(pipe, model):
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0].numpy()
    np.testing.assert_allclose(pipe.model.logits(PROMPT), expected, atol=2e-4)


def edit_config(folder, **changes):
    edit_json(folder / "adapter_config.json", **changes)


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    """An adapter's folder, and the tokens of its merged model."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, theirs(save_adapter(folder, tiny_llama, target_modules="all-linear").merge_and_unload())


@pytest.fixture
def adapter(trained, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        (
            "llama",
            {
                "target_modules": [*ATTENTION, "up_proj"],
                "rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 7},
                "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 20, "proj": 99, "up_proj": 1},
            },
        ),
        ("llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        ("llama", {"target_modules": ATTENTION, "trainable_token_indices": PROMPT[1:3]}),
        ("qwen2", {"target_modules": ATTENTION, "lora_bias": True}),
        ("qwen2", {"target_modules": ATTENTION, "bias": "all", "layers_to_transform": [1]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("phi3", {"target_modules": "all-linear", "use_dora": True}),
        ("gpt_neox", {"target_modules": ["query_key_value", "lm_head"]}),
        ("lfm2", {"target_modules": "all-linear"}),
    ],
    ids=str,
)
def test_a_decoder_gives_the_merged_models_tokens(model_type, settings, tmp_path):
    base = save_causal(tmp_path / "base", model_type)
    merged = save_adapter(tmp_path / "lora", tmp_path / "base", task_type="CAUSAL_LM", **settings).merge_and_unload()
    with load(tmp_path / "lora") as pipe:
        assert ours(pipe) == theirs(merged) != theirs(base)
        assert_same_logits(pipe, merged)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_an_adapter_on_a_multimodal_checkpoint_may_also_change_its_vision_tower(model_type, tmp_path):
    base = save_multimodal(tmp_path / "base", model_type)
    model = save_adapter(
        tmp_path / "lora", tmp_path / "base", "AutoModelForImageTextToText", target_modules="all-linear"
    )
    merged = model.merge_and_unload()
    with load(tmp_path / "lora") as pipe:
        assert ours(pipe) == theirs(merged) != theirs(base)
        assert_same_logits(pipe, merged)
        assert verify(pipe).passed


@pytest.mark.parametrize(
    ("model_type", "stacked", "settings"),
    [
        ("mixtral", False, {"target_modules": "all-linear"}),
        ("mixtral", True, {"target_modules": ["w2"], "modules_to_save": ["gate"]}),
        ("qwen3_moe", False, {"target_modules": ["gate_proj", "up_proj"], "use_rslora": True}),
        ("qwen3_moe", True, {"target_modules": "all-linear", "alpha_pattern": {"down_proj": 20, "gate.weight": 2}}),
    ],
    ids=str,
)
def test_an_adapter_on_experts_gives_the_merged_models_logits(model_type, stacked, settings, tmp_path):
    base = save_causal(tmp_path / "base", model_type).bfloat16()
    base.save_pretrained(tmp_path / "base", save_original_format=not stacked)
    merged = save_adapter(tmp_path / "lora", tmp_path / "base", **settings).merge_and_unload()
    for backend in ("onnx", "torch"):
        with load(tmp_path / "lora", backend=backend, precision="fp32") as pipe:
            assert_same_logits(pipe, merged)


def test_an_adapter_from_before_experts_were_stacked_may_change_only_some_of_them(tmp_path):
    base = save_causal(tmp_path / "base", "mixtral").bfloat16()
    base.save_pretrained(tmp_path / "base")
    save_adapter(tmp_path / "lora", tmp_path / "base", target_modules=ATTENTION)
    down, up, name = torch.randn(4, 128) / 9, torch.randn(64, 4), "model.layers.1.block_sparse_moe.experts"
    factors = {
        f"base_model.model.{name}.{n}.w2.lora_{k}.weight": x.clone()
        for k, x in (("A", down), ("B", up))
        for n in (1, 2)
    }
    save_file(factors, tmp_path / "lora" / "adapter_model.safetensors")
    base = reference_model(tmp_path / "base")
    base.model.layers[1].mlp.experts.down_proj.data[1:3] += up @ down * 6 / 4
    with load(tmp_path / "lora") as pipe:
        assert_same_logits(pipe, base)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": {"embed_tokens": PROMPT[1:3]}},
        {"tokens": VOCABULARY_SIZE + 8},
        {"tokens": VOCABULARY_SIZE + 8, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"tokens": VOCABULARY_SIZE + 8, "target_modules": ["embed_tokens"]},
        {"tokens": VOCABULARY_SIZE + 8, "trainable_token_indices": [VOCABULARY_SIZE, PROMPT[1]]},
    ],
    ids=str,
)
def test_a_tied_table_behaves_as_it_did_in_training(settings, tmp_path):
    """peft's own merge writes through the tie, and warns of that. So the reference is the model before the merge."""
    save_causal(tmp_path / "base", tie_word_embeddings=True)
    model = save_adapter(tmp_path / "lora", tmp_path / "base", **{"target_modules": ATTENTION, **settings})
    for backend in ("onnx", "torch"):
        with load(tmp_path / "lora", backend=backend) as pipe:
            assert_same_logits(pipe, model)


def test_an_adapter_is_merged_in_fp32_whatever_the_base_is_stored_in(tmp_path, kernels):
    save_causal(tmp_path / "base").bfloat16().save_pretrained(tmp_path / "base", max_shard_size="60KB")
    (tmp_path / "base" / "model.safetensors").unlink(missing_ok=True)
    merged = save_adapter(tmp_path / "lora", tmp_path / "base", target_modules=ATTENTION).merge_and_unload()
    with load(tmp_path / "lora", kernels=kernels) as pipe:
        assert_same_logits(pipe, merged)
        assert verify(pipe).passed


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_an_adapter_is_merged_before_rounding(precision, kernels, tiny_llama, tmp_path):
    merged = save_adapter(tmp_path / "lora", tiny_llama, target_modules="all-linear").merge_and_unload()
    merged.save_pretrained(shutil.copytree(tiny_llama, tmp_path / "merged"))
    adapted, whole = (load(tmp_path / name, precision=precision, kernels=kernels) for name in ("lora", "merged"))
    np.testing.assert_allclose(adapted.model.logits(PROMPT), whole.model.logits(PROMPT), atol=0.05)


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_t5_gives_the_merged_models_tokens(backend, tmp_path):
    base = save_t5(tmp_path / "base")
    settings = {"task_type": "SEQ_2_SEQ_LM", "target_modules": ["q", "k", "v", "o", "wi"], "lora_alpha": 16}
    merged = save_adapter(tmp_path / "lora", tmp_path / "base", "AutoModelForSeq2SeqLM", **settings).merge_and_unload()
    base.generation_config.decoder_start_token_id = merged.generation_config.decoder_start_token_id = 0
    with load(tmp_path / "lora", backend=backend) as pipe:
        source = pipe.tokenizer.encode(TEXT)
        assert ours(pipe) == theirs(merged, source) != theirs(base, source)


@pytest.mark.parametrize("backend", ["onnx", "torch"])
@pytest.mark.parametrize("saved_by", ["AutoModel", "AutoModelForPreTraining", "AutoModelForSequenceClassification"])
def test_a_classifier_gets_its_task_and_its_labels_from_the_adapter(saved_by, backend, tmp_path):
    save_bert(tmp_path / "base", saved_by)
    loading = {"num_labels": 5, "ignore_mismatched_sizes": True}
    settings = {"task_type": "SEQ_CLS", "target_modules": ["query", "value"], "loading": loading}
    model = save_adapter(tmp_path / "lora", tmp_path / "base", "AutoModelForSequenceClassification", **settings)
    with load(tmp_path / "lora", backend=backend) as pipe, torch.no_grad():
        ids = torch.tensor([pipe.preprocessor.encode(TEXT)])
        expected, result = model.merge_and_unload()(ids).logits[0].softmax(0), pipe(TEXT)
    assert pipe.task == "text-classification"
    assert result["labels"] == [f"LABEL_{place}" for place in expected.argsort(descending=True)]
    np.testing.assert_allclose(result["scores"], sorted(expected, reverse=True), atol=1e-5)


@pytest.mark.parametrize(
    ("encoder", "task", "task_type"),
    [
        ("distilbert", CLASSIFY, "SEQ_CLS"),
        ("roberta", CLASSIFY, "SEQ_CLS"),
        ("modernbert", CLASSIFY, "SEQ_CLS"),
        ("deberta-v3", TAG, "TOKEN_CLS"),
        ("bert", ANSWER, "QUESTION_ANS"),
    ],
)
def test_a_masked_language_model_gets_the_adapters_head(encoder, task, task_type, tmp_path):
    save_headed(tmp_path / "base", FILL, encoder)
    settings = {"task_type": task_type, "target_modules": "all-linear", "exclude_modules": ["classifier", "qa_outputs"]}
    model = save_adapter(tmp_path / "lora", tmp_path / "base", f"AutoModel{HEADS[task]}", **settings).merge_and_unload()
    ids = [2, 9, 17, 30, 11, 3]
    with load(tmp_path / "lora") as pipe:
        assert (pipe.task, pipe.model.backend_kind) == (task, "graphs")
        np.testing.assert_allclose(pipe.model([ids])[0], reference_output(model, {"input_ids": ids}), atol=1e-4)


def test_a_classifier_on_an_embedder_takes_its_label_names_from_a_config_beside_it(tmp_path):
    save_bert(tmp_path / "base")
    save_sentence_files(tmp_path / "base")
    (tmp_path / "base" / "configuration.json").write_text(json.dumps({"task": "sentence-embedding"}))
    settings = {"task_type": "SEQ_CLS", "target_modules": ["query"]}
    save_adapter(tmp_path / "lora", tmp_path / "base", "AutoModelForSequenceClassification", **settings)
    (tmp_path / "lora" / "config.json").write_text(json.dumps({"id2label": {"0": "ham", "1": "spam"}}))
    with load(tmp_path / "lora") as pipe:
        assert sorted(pipe(TEXT)["labels"]) == ["ham", "spam"]
        pipe.save_pretrained(tmp_path / "saved")
        assert load(tmp_path / "saved")(TEXT) == pipe(TEXT)


def test_an_embedder_keeps_its_bases_pooling_and_dense_layers(tmp_path):
    from sentence_transformers import SentenceTransformer

    save_bert(tmp_path / "base")
    save_sentence_files(tmp_path / "base", dense(), pooling={"pooling_mode_cls_token": True})
    settings = {"task_type": "FEATURE_EXTRACTION", "target_modules": ["query", "value"]}
    merged = save_adapter(tmp_path / "lora", tmp_path / "base", "AutoModel", **settings).merge_and_unload()
    merged.save_pretrained(shutil.copytree(tmp_path / "base", tmp_path / "merged"))
    expected = SentenceTransformer(str(tmp_path / "merged"), device="cpu").encode(TEXT)
    np.testing.assert_allclose(load(tmp_path / "lora")(TEXT)["text_embedding"], expected, atol=1e-5)
    assert not np.allclose(load(tmp_path / "base")(TEXT)["text_embedding"], expected, atol=1e-3)


def test_whisper_gives_the_merged_models_tokens(tmp_path):
    from transformers import GenerationMixin, WhisperFeatureExtractor

    from modelyard.generation import GenerationOptions, Request

    base, modules = save_whisper(tmp_path / "base"), ["q_proj", "v_proj", "fc1", "conv2"]
    settings = {"target_modules": modules, "use_dora": True, "lora_alpha": 16}
    model = save_adapter(tmp_path / "lora", tmp_path / "base", "WhisperForConditionalGeneration", **settings)
    features = WhisperFeatureExtractor.from_pretrained(tmp_path / "base")(
        sound() / 2**15, sampling_rate=16_000, return_tensors="pt"
    ).input_features
    plain = {"suppress_tokens": [], "begin_suppress_tokens": [], "eos_token_id": 0, "max_new_tokens": 12}
    before, after = (
        GenerationMixin.generate(each, features, min_new_tokens=12, **plain)[0].tolist()
        for each in (base, model.merge_and_unload())
    )
    with load(tmp_path / "lora") as pipe:
        options = GenerationOptions(min_new_tokens=12, **plain)
        request = Request(after[:1], options, 13, context=pipe.model.hidden_states(features[0].numpy()))
        pipe.model.engine.submit(request)
        pipe.model.engine.wait(lambda: request.done)
    assert pipe.task == "auto-speech-recognition"
    assert list(request.result()[0][0]) == after[1:] != before[1:]


def test_ranks_merge_it_too(tmp_path):
    save_causal(tmp_path / "base", "gpt2")
    merged = save_adapter(tmp_path / "lora", tmp_path / "base", target_modules=["c_attn", "c_proj"]).merge_and_unload()
    with load(tmp_path / "lora", world_size=2) as pipe:
        assert (pipe.model.backend_kind, ours(pipe)) == ("ranks", theirs(merged))


def test_each_way_to_name_an_adapter(trained, adapter, tiny_llama, tmp_path, monkeypatch):
    edit_config(adapter, base_model_name_or_path="/gone")
    beside = shutil.copytree(adapter, shutil.copytree(tiny_llama, tmp_path / "beside"), dirs_exist_ok=True)
    (tmp_path / "run.yaml").write_text(f"model: {{source: {tiny_llama}, adapter: adapter}}")
    assert ours(load(tiny_llama, adapter=adapter)) == trained[1]
    assert ours(load(beside)) == ours(load(beside, backend="torch")) == trained[1]
    assert ours(load(None, config=tmp_path / "run.yaml")) == trained[1]
    assert ours(load(beside, adapter=False)) == ours(load(tiny_llama)) != trained[1]
    assert ours(load(tiny_llama, adapter=adapter, draft_model={"precision": "int8"})) == trained[1]
    with pytest.raises(HubError, match=r"adapter for /gone\. Give its base as the model, with adapter="):
        load(adapter)


def test_merging_needs_no_torch(trained):
    code = """
        import sys
        sys.modules.update(torch=None, transformers=None, peft=None)
        from modelyard import build_pipeline
        pipe = build_pipeline(model=sys.argv[1], device="cpu", kernels="portable")
        print(pipe(sys.argv[2], max_new_tokens=12, min_new_tokens=12)["token_ids"])
    """
    assert json.loads(run_python(code, trained[0], TEXT)) == trained[1]


def test_a_fine_tune_does_not_go_by_its_bases_name(adapter, tiny_llama):
    from modelyard.server import create_app

    with load(tiny_llama) as base, load(adapter) as tuned:
        assert list(create_app([base, tuned]).state.service.served) == [str(tiny_llama), str(adapter)]
        assert str(adapter) in repr(tuned)
    assert str(adapter) in [entry.source for entry in graph_cache.entries()]


def test_a_quantised_base_is_replaced_as_the_message_says(trained, adapter, tiny_llama, tmp_path):
    config = shutil.copytree(tiny_llama, tmp_path / "bnb-4bit") / "config.json"
    edit_json(config, quantization_config={"quant_method": "bitsandbytes"})
    edit_config(adapter, base_model_name_or_path=str(config.parent))
    with pytest.raises(ModelError, match=f"bitsandbytes.* with adapter='{adapter}' and precision"):
        load(adapter)
    assert ours(load(tiny_llama, adapter=adapter)) == trained[1]


def test_a_config_left_beside_merged_weights_says_how_to_go_on(adapter, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "merged")
    shutil.copy(adapter / "adapter_config.json", folder)
    with pytest.raises(ModelError, match="pass adapter=False"):
        load(folder)
    assert ours(load(folder, adapter=False)) == ours(load(tiny_llama))


def test_an_adapter_in_pytorchs_format(trained, adapter):
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert ours(load(adapter)) == trained[1]


def test_it_is_part_of_the_config_and_of_saves_and_exports(trained, adapter, tiny_llama, tmp_path):
    with load(adapter) as pipe:
        assert pipe.config["model"] == {"source": str(tiny_llama), "adapter": str(adapter), "threads": 1}
        assert ours(build_pipeline(config=pipe.config)) == ours(pickle.loads(pickle.dumps(pipe))) == trained[1]
        pipe.save_pretrained(tmp_path / "saved")
        pipe.export(tmp_path / "exported")
    assert verify(load(tmp_path / "exported"), reference=adapter).passed
    shutil.rmtree(adapter)
    assert ours(load(tmp_path / "saved")) == ours(load(tmp_path / "exported")) == trained[1]
    assert not any(path.is_symlink() for path in (tmp_path / "saved").iterdir())
    with pytest.raises(ConfigError, match="is ONNX already"):
        load(tmp_path / "exported", adapter=trained[0])


def test_the_graph_is_built_again_only_when_the_adapter_changes(trained, adapter, tiny_llama):
    assert ours(load(adapter)) == trained[1]
    built = graph_cache.entries()
    load(adapter)
    assert graph_cache.entries() == built
    merged = save_adapter(adapter, tiny_llama, seed=1, target_modules="all-linear").merge_and_unload()
    assert ours(load(adapter)) == theirs(merged) != trained[1]
    edit_config(adapter, lora_alpha=0)
    assert len(graph_cache.entries()) == len(built)
    assert ours(load(adapter)) == ours(load(tiny_llama))


def test_the_adapters_own_tokenizer_comes_first_for_as_long_as_it_is_there(adapter, tiny_llama):
    def prompt():
        return load(adapter).preprocessor([{"role": "user", "content": "Hi"}])["text"]

    usual = prompt()
    settings = json.loads((tiny_llama / "tokenizer_config.json").read_text())
    (adapter / "tokenizer_config.json").write_text(
        json.dumps({**settings, "chat_template": "Q: {{ messages[0].content }}"})
    )
    assert prompt() == "Q: Hi"
    (adapter / "tokenizer_config.json").unlink()
    assert prompt() == usual


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("alora_invocation_tokens", [1]),
        ("layer_replication", [[0, 1]]),
        ("target_parameters", ["experts.down_proj"]),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 2}),
        ("use_a_newer_variant", True),
        ("alpha_pattern", {"(": 2}),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(key, value, adapter):
    edit_config(adapter, **{key: value})
    with pytest.raises(ModelError, match=key):
        load(adapter)


@pytest.mark.parametrize("backend", ["onnx", "torch"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda name, tensor: {name.replace("layers.1", "layers.9"): tensor}, "layers.9.* which the base lacks"),
        (lambda name, tensor: {name: tensor[:-1].clone() if "lora_B" in name else tensor}, "does not fit"),
        (lambda name, tensor: {} if "lora_B" in name else {name: tensor}, "has only lora_A"),
        (lambda name, tensor: {name.replace("lora_B", "lora_E"): tensor}, "lora_E.* cannot be merged"),
        (lambda name, tensor: {name: tensor * np.nan}, "not finite"),
        (lambda name, tensor: {}, "holds no tensors"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused(damage, message, backend, adapter):
    path = adapter / "adapter_model.safetensors"
    save_file({key: value for item in load_file(path).items() for key, value in damage(*item).items()}, path)
    with pytest.raises(ModelError, match=message):
        load(adapter, backend=backend)


def test_a_wrong_adapter_key_says_what_it_takes(tiny_llama, adapter):
    with pytest.raises(ConfigError, match="one hub id or folder"):
        load(tiny_llama, adapter=[str(adapter)] * 2)
    with pytest.raises(ModelError, match=r"not a whole adapter: it needs adapter_config\.json"):
        load(tiny_llama, adapter=tiny_llama)
    with pytest.raises(HubError, match="adapter: There is no folder"):
        load(tiny_llama, adapter="./no/such/folder")
