import json
import re
import shutil

import pytest

from modelyard import build_pipeline
from modelyard.cli import info
from modelyard.pipelines.survey import survey
from modelyard.runtime import graph_cache
from tests.adapters import save_adapter
from tests.checkpoints import save_causal, save_multimodal
from tests.encoder_checkpoints import save_t5
from tests.headed_checkpoints import save_headed


def facts(out):
    return dict(re.split(r"  +", line, maxsplit=1) for line in out.splitlines() if line)


def test_it_says_what_would_run(cli, tiny_llama, tmp_path):
    model = save_adapter(tmp_path / "lora", tiny_llama, target_modules=["q_proj"]).merge_and_unload()
    built = graph_cache.entries()
    status, out, _ = cli("info", "lora", "-s", "kernels=portable")
    assert (status, graph_cache.entries()) == (0, built)
    assert facts(out).items() >= {
        ("Model", str(tiny_llama)),
        ("Adapter", str(tmp_path / "lora")),
        ("Parameters", f"{model.num_parameters():,}"),
        ("Task", "text-generation"),
        ("Backend", "ONNX graphs, with portable kernels"),
    }
    assert list(facts(out))[-4:] == ["fp32", "fp16", "int8", "int4"]
    on_torch = facts(cli("info", tiny_llama, "-s", "backend=torch").out)
    assert (on_torch["Backend"], list(on_torch)[-2:]) == ("torch", ["fp32", "fp16"])


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_only_the_text_part_of_a_multimodal_checkpoint_is_counted(model_type, tmp_path):
    model = save_multimodal(tmp_path, model_type)
    parameters = {*model.model.language_model.parameters(), *model.lm_head.parameters()}
    found = survey(str(tmp_path))
    assert (found.task, found.parameters) == ("text-generation", sum(each.numel() for each in parameters))


def test_an_export_and_a_ready_file_have_one_size(cli, tiny_llama, tmp_path):
    build_pipeline(model=tiny_llama, precision="int8", device="cpu").export(tmp_path / "out")
    size = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.onnx*"))
    assert survey(str(tmp_path / "out")).memory == {"int8": size}
    found = survey(str(tmp_path / "out" / "decoder.onnx"))
    assert (found.task, found.memory) == ("onnx-base", {"as it is": size})


@pytest.mark.parametrize(
    ("kind", "kernels"), [("llama", "auto"), ("llama", "portable"), ("t5", "auto"), ("bert", "auto")]
)
def test_the_estimate_is_near_the_size_of_the_built_weights(kind, kernels, tmp_path):
    """Each graph also holds one table of tokens, which stays on disk."""
    wide = {"hidden_size": 256, "intermediate_size": 768}
    if kind == "llama":
        model = save_causal(tmp_path, **wide)
    elif kind == "t5":
        model = save_t5(tmp_path, d_model=256, d_ff=768, d_kv=64)
    else:
        model = save_headed(tmp_path, "token-classification", **wide)
    found = survey(str(tmp_path), kernels=kernels)
    if kind == "t5" and "portable" in found.backend:
        pytest.skip("a portable T5 keeps some layers in fp32, which the estimate does not know")
    for precision, estimate in found.memory.items():
        with build_pipeline(model=tmp_path, precision=precision, kernels=kernels, device="cpu") as pipe:
            names = pipe.model.graph_names
            built = sum(map(pipe.model._graph_size, names)) - len(names) * model.get_input_embeddings().weight.nbytes
        assert estimate == pytest.approx(built, rel=0.2), precision


@pytest.mark.parametrize(
    ("changes", "gone", "reason"),
    [
        ({"hidden_act": "mish"}, None, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, None, "AWQ"),
        ({"model_type": "unheard-of"}, None, "'unheard-of' is not registered"),
        ({}, "model.safetensors", "has no weights"),
        ({}, "tokenizer.json", "has no tokenizer"),
        ({}, "config.json", "is not a model folder"),
    ],
)
def test_it_gives_the_reason_why_not(changes, gone, reason, cli, tiny_llama, tmp_path):
    config = shutil.copytree(tiny_llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    if gone:
        config.with_name(gone).unlink()
    status, out, err = cli("info", "model", "--set", "precision=int8")
    assert (status, out) == (1, "")
    assert reason in err


def test_a_model_that_does_not_fit_is_an_error(cli, tiny_llama, monkeypatch):
    free = info.PROCESS_BYTES + survey(str(tiny_llama)).memory["int8"]
    monkeypatch.setattr(info, "host_memory", lambda: (free, free))
    status, out, _ = cli("info", tiny_llama)
    assert (status, [line.split()[-1] for line in out.splitlines()[-4:]]) == (0, ["no", "no", "yes", "yes"])
    status, _, err = cli("info", tiny_llama, "-s", "precision=fp32")
    assert (status, err) == (1, "Error: The model does not fit in the free memory, in fp32.\n")
