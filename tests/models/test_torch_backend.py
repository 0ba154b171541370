"""backend="torch", against transformers' own generate and forward."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import modelyard
from modelyard import ModelyardWarning, build_pipeline
from modelyard.errors import ConfigError, DeviceError, InputError, ModelError, PipelineError, RegistryError
from modelyard.generation import Feed
from modelyard.models.architectures.llama import Llama
from modelyard.models.backends.pytorch.decoder import TorchDecoder
from tests.encoder_checkpoints import FEATURES, SENTENCES, TEXT2TEXT, assert_close, load, save_sentence_files, save_t5
from tests.generation.helpers import (
    EOS,
    before_end,
    edit_json,
    edit_weights,
    random_tokens,
    reference_logits,
    reference_output,
    streamed,
)
from tests.torch_checkpoints import CAUSAL, SEQ2SEQ, on_torch, save

GENERATION = "text-generation"
PROMPTS = ["Hello there! How are you today?", "the fox the fox the fox the fox the", "A"]


@pytest.fixture(scope="module", params=[*CAUSAL, *SEQ2SEQ])
def generator(request, tmp_path_factory):
    reference = save(folder := tmp_path_factory.mktemp("generator"), request.param)
    return on_torch(TEXT2TEXT if request.param in SEQ2SEQ else GENERATION, folder, max_new_tokens=10), reference


@pytest.fixture
def opt(tmp_path):
    save(tmp_path / "opt", "opt")
    return tmp_path / "opt"


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"repetition_penalty": 1.5}], ids=str)
def test_a_batch_gets_transformers_tokens(generator, options):
    pipe, reference = generator
    expected = []
    for ids in map(pipe.tokenizer.encode, PROMPTS):
        output = reference_output(reference, ids, max_new_tokens=10, **options)[0].tolist()
        expected.append(before_end(output[1 if pipe.task == TEXT2TEXT else len(ids) :], EOS))
    assert any(expected)
    for drafts in (0, 5):
        results = pipe(PROMPTS, prompt_lookup_num_tokens=drafts, **options)
        assert [result["token_ids"] for result in results] == expected


def test_streams_threads_and_samples_agree_with_a_lone_call(generator):
    pipe, options = generator[0], {"temperature": 1.5, "seed": 0}
    assert "".join(streamed(pipe, PROMPTS[0], **options))
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda prompt: pipe(prompt, **options), PROMPTS))
    assert together == [pipe(prompt, **options) for prompt in PROMPTS]
    assert len({each["text"] for each in pipe(PROMPTS[0], num_return_sequences=3, **options)["sequences"]}) > 1
    assert pipe.model.engine.active == 0


def test_verify_passes(generator):
    names = [check.name for check in modelyard.verify(generator[0]).checks if check.name != "chat template"]
    assert names == ["token ids", "random padded batch", "real text", "greedy answers"]


@pytest.mark.parametrize("model_type", [*CAUSAL, "recurrent_gemma"])
def test_any_run_of_forks_rewinds_and_steps_gives_the_uncached_logits(tmp_path, model_type):
    reference, random = save(tmp_path, model_type), np.random.default_rng(0)
    decoder = TorchDecoder(on_torch(GENERATION, tmp_path).model.module)
    lines = {slot: [] for slot in decoder.open([None, None])}
    for step in range(14):
        feeds = []
        for slot, tokens in lines.items():
            new = random.integers(7, 300, random.choice([1, 1, 1, 3])).tolist()
            feeds.append(Feed(slot, new, int(random.choice([0, 1, 1, 1, len(new)]))))
            tokens += new
        expected = [
            row for f in feeds for row in reference_logits(reference, lines[f.slot])[::-1][: f.logit_count][::-1]
        ]
        for found, row in zip(decoder.step(feeds), expected, strict=True):
            assert_close(found, row)
        slot = list(lines)[random.integers(len(lines))]
        if step % 3 == 0:
            lines[decoder.fork(slot)] = list(lines[slot])
        elif step % 3 == 1:
            decoder.rewind(slot, 1)
            lines[slot].pop()
        elif step % 2:
            decoder.release(slot)
            del lines[slot]


def test_the_cache_is_used_and_a_requests_beams_run_together(generator):
    pipe, shapes = generator[0], []
    module = pipe.model.module
    name = "decoder_input_ids" if pipe.task == TEXT2TEXT else "input_ids"
    with module.register_forward_pre_hook(lambda _, __, given: shapes.append(given[name].shape), with_kwargs=True):
        pipe(PROMPTS[0], num_beams=3, min_new_tokens=4, max_new_tokens=4)
    assert [rows for rows, _ in shapes] == [1, 3, 3, 3]
    assert all(tokens == 1 for _, tokens in shapes[1:]) == (module.config.model_type != "openai-gpt")


def test_a_prompt_longer_than_a_step(tmp_path):
    reference = save(tmp_path, "gemma2", max_position_embeddings=1024)
    pipe, prompt = on_torch(GENERATION, tmp_path), "z q " * 150
    ids = pipe.tokenizer.encode(prompt)
    assert len(ids) > 512
    expected = reference_output(reference, ids, max_new_tokens=3)[0, len(ids) :].tolist()
    assert pipe(prompt, max_new_tokens=3)["token_ids"] == expected


@pytest.mark.parametrize("model_type", ["roberta", "mpnet", "distilbert", "bart", "umt5", "gemma2"])
def test_hidden_states_are_transformers(tmp_path, model_type):
    reference = save(tmp_path, model_type, "AutoModel")
    encoder = reference.get_encoder() if model_type in SEQ2SEQ else reference
    pipe, texts = on_torch(FEATURES, tmp_path), [*PROMPTS, "B"]
    for text, result in zip(texts, pipe(texts), strict=True):
        with torch.no_grad():
            expected = encoder(torch.tensor([pipe.tokenizer.encode(text)])).last_hidden_state[0]
        assert_close(result["text_embedding"], expected.numpy())


@pytest.mark.parametrize(("model_type", "limit"), [("roberta", 63), ("mpnet", 62), ("bart", 64)])
def test_the_longest_input_runs_and_a_longer_one_is_refused(tmp_path, model_type, limit):
    save(tmp_path, model_type, "AutoModel")
    pipe = on_torch(FEATURES, tmp_path)
    assert len(pipe("z q " * 40, truncation=True)["text_embedding"]) == limit
    with pytest.raises(InputError, match=f"limit is {limit}"):
        pipe("z q " * 40)


def test_sentence_vectors_are_sentence_transformers(tmp_path):
    save(tmp_path, "mpnet", "AutoModelForMaskedLM")  # with a head to leave, and no pooler
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<unk>")
    save_sentence_files(tmp_path, ("Normalize", None), max_seq_length=48)
    assert modelyard.verify(on_torch(SENTENCES, tmp_path)).checks[-1].name == "sentence vectors"


def test_an_architecture_with_a_graph_runs_on_torch_only_when_asked(tiny_llama, tmp_path):
    save_t5(tmp_path)
    for task, folder in [(GENERATION, tiny_llama), (TEXT2TEXT, tmp_path)]:
        graph, eager = load(task, folder), on_torch(task, folder)
        assert (hasattr(graph.model, "sessions"), hasattr(eager.model, "module")) == (True, True)
        assert eager(PROMPTS, max_new_tokens=8) == graph(PROMPTS, max_new_tokens=8)
    assert_close(*(each(FEATURES, tmp_path)("fox")["text_embedding"] for each in (load, on_torch)))


def test_no_graph_falls_back_with_one_notice(opt, capfd):
    capfd.readouterr()
    with pytest.warns(ModelyardWarning, match="slower path") as notices:  # noqa: PT031
        pipe = build_pipeline(GENERATION, opt, device="cpu", max_new_tokens=4)
        result = pipe("Hello")
    assert (len(notices), capfd.readouterr().err) == (1, "")
    assert result == on_torch(GENERATION, opt)("Hello", max_new_tokens=4)
    with pytest.raises(RegistryError, match="'opt' is not registered"):
        build_pipeline(GENERATION, opt, backend="onnx")


def test_it_saves_pickles_and_closes_but_has_no_graph_to_export(tiny_llama, tmp_path):
    with on_torch(GENERATION, tiny_llama, precision="fp16", max_new_tokens=4) as pipe:
        pipe.save_pretrained(tmp_path / "saved")
        for again in (build_pipeline(model=tmp_path / "saved"), pickle.loads(pickle.dumps(pipe))):
            assert again.model.module.dtype == torch.float16
            assert again("Hello") == pipe("Hello")
        with pytest.raises(ModelError, match="no ONNX graph"):
            pipe.export(tmp_path / "export")
    with pytest.raises(PipelineError, match="closed"):
        pipe.model.batch_logits([random_tokens(3)], [None])


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int8"},
        {"precision": "int4"},
        {"draft_model": "other"},
        {"tuning_results": "results.json"},
        {"providers": ["CPUExecutionProvider"]},
        {"session_options": {"log_severity_level": 0}},
        {"world_size": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", [None, "torch"])
def test_options_that_torch_cannot_honour_are_refused(opt, options, backend, monkeypatch):
    monkeypatch.chdir(opt)
    (opt / "results.json").write_text("[]")
    with pytest.raises(ConfigError, match=next(iter(options))):
        on_torch(GENERATION, opt, backend=backend, **options)


def test_a_class_with_only_a_graph_and_an_export_refuse_torch(tiny_llama, tmp_path):
    with pytest.raises(ConfigError, match="cannot run on backend='torch'"):
        Llama.from_pretrained(tiny_llama, backend="torch")
    load(GENERATION, tiny_llama).export(tmp_path)
    with pytest.raises(ConfigError, match="is an export"):
        on_torch(GENERATION, tmp_path)


def test_a_gpu_that_torch_lacks_is_refused(opt):
    with pytest.raises(DeviceError, match=r"torch .* sees"):
        modelyard.Model.from_pretrained(opt, backend="torch", device="cuda:99")


@pytest.mark.parametrize(("model_type", "task"), [("roberta", GENERATION), ("bart", GENERATION), ("opt", TEXT2TEXT)])
def test_a_checkpoint_of_another_kind_is_refused(tmp_path, model_type, task):
    save(tmp_path, model_type)
    with pytest.raises(ModelError, match=f"a {model_type} model, as a"):
        on_torch(task, tmp_path)
    with pytest.raises(RegistryError, match="not registered"):
        build_pipeline(task, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lack 16 tensor"),
        ({"ffn_dim": 40}, "cannot load"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
        ({"model_type": None}, "model_type"),
    ],
)
def test_weights_that_do_not_fit_are_refused(opt, changes, message):
    edit_json(opt / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        on_torch(GENERATION, opt)


def test_spare_weights_warn_and_damaged_ones_are_errors(opt):
    edit_weights(opt, lambda tensors: tensors["model.decoder.final_layer_norm.weight"].fill(np.nan))
    for task in (GENERATION, FEATURES):
        with pytest.raises(ModelError, match="not finite"):
            on_torch(task, opt)("Hello")
    edit_json(opt / "config.json", num_hidden_layers=1)
    with pytest.warns(ModelyardWarning, match="does not use"):
        on_torch(GENERATION, opt)
    (opt / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="cannot load"):
        on_torch(GENERATION, opt)


def test_a_folder_runs_no_code(opt, tmp_path):
    (opt / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(opt / "config.json", auto_map=classes, attn_implementation="flex_attention")
    assert on_torch(GENERATION, opt).model.module.config._attn_implementation == "sdpa"
    edit_json((custom := shutil.copytree(opt, tmp_path / "custom")) / "config.json", model_type="custom")
    with pytest.raises(ModelError, match="never runs the code"):
        build_pipeline(GENERATION, custom)
    assert not (tmp_path / "marker").exists()
