"""The check, on a stand-in GPU that is given deliberately wrong graphs."""

import re
import sys
from pathlib import Path

import onnx
import pytest

import modelyard
from modelyard import build_pipeline, gpu_check
from modelyard.cli import main
from modelyard.errors import DeviceError, ModelyardWarning
from modelyard.gpu_check import families, trials, verdicts
from modelyard.gpu_check.families import BASICS, FAMILIES
from modelyard.graphs.precision import Target
from modelyard.runtime import cuda
from modelyard.runtime.devices import Device
from modelyard.runtime.library import onnxruntime
from tests.checkpoints import save_causal
from tests.encoder_checkpoints import TEXT2TEXT, save_t5
from tests.generation.helpers import load
from tests.gpus import failing, pretend_gpu, wrong
from tests.onnx_files.graphs import write

GPU = Device("cuda")
WRONG_BASICS = wrong("QuickGelu", alpha=0.5)
WRONG_EXPERTS = wrong("MoE", k=1)


def rewired(operator, target, source):
    """A fault: one input of that operator is read in the place of another."""

    def change(node):
        if node.op_type == operator and len(node.input) > max(target, source):
            node.input[target] = node.input[source] if source >= 0 else ""

    return change


def replaced(operator, other):
    def change(node):
        node.op_type = other if node.op_type == operator else node.op_type

    return change


def forgets_states(node):
    if node.op_type == "Where" and node.input[1].startswith("state."):
        node.input[1], node.input[2] = node.input[2], node.input[1]


FAULTS = {
    BASICS: WRONG_BASICS,
    "quantised products": rewired("MatMulNBits", 5, -1),
    "attention": rewired("MultiHeadAttention", 4, -1),
    "soft-capped attention": wrong("Attention", softcap=0.0),
    "distance scores": replaced("Abs", "Sign"),
    "convolutions": wrong("MaxPool", pads=[0, 0, 1, 1]),
    "cached attention": wrong("GroupQueryAttention", rotary_interleaved=1),
    "cached attention with a window": wrong("GroupQueryAttention", local_window_size=21),
    "cached attention with a soft cap": wrong("GroupQueryAttention", softcap=0.0),
    "cached attention with a bias": rewired("GroupQueryAttention", 10, -1),
    "cached attention with wide heads": wrong("GroupQueryAttention", scale=128**-0.5),
    "cross-attention": wrong("ScatterElements", reduction="min"),
    "experts": WRONG_EXPERTS,
    "quantised experts": wrong("QMoE", k=1),
    "causal convolution": forgets_states,
    "gated delta rule": forgets_states,
}


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """With a cache of its own, and only those families that the tests' models use."""
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "cache"))
    few = {name: FAMILIES[name] for name in (BASICS, "experts", "cached attention with a window")}
    monkeypatch.setattr(verdicts, "FAMILIES", few)
    monkeypatch.setattr(families, "FAMILIES", few)
    return pretend_gpu(monkeypatch)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    save_causal(folder := tmp_path_factory.mktemp("mixtral"), "mixtral")
    return folder


def new_process(gpu):
    verdicts._remembered.cache_clear()
    gpu.graphs.clear()


def doctor(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["modelyard", "doctor", "--gpu"])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, capsys.readouterr().out


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_passes_a_right_graph_and_fails_a_wrong_one(monkeypatch, name):
    gpu = pretend_gpu(monkeypatch, wrong("MatMulNBits", accuracy_level=0))  # CUDA does not round activations
    [right] = trials.until_an_error(0, [name])
    assert (right.passed, right.difference < 0.02) == (True, True), right
    gpu.faults.append(FAULTS[name])
    monkeypatch.setitem(FAMILIES, name, FAMILIES[name]._replace(trials=FAMILIES[name].trials[:1]))
    [outcome] = trials.until_an_error(0, [name])
    assert (outcome.error, outcome.passed) == ("", False)


def test_the_families_hold_every_operator_that_a_graph_for_cuda_can(tmp_path):
    operators = set()
    for name, family in FAMILIES.items():
        for trial in family.trials:
            path = trials.write(trial, Target(trial.precision, "cuda"), tmp_path)
            operators |= {node.op_type for node in onnx.load(path).graph.node}
            assert name in families.needed_by([path])
    package = Path(modelyard.__file__).parent
    files = [*package.glob("graphs/*.py"), *package.glob("graphs/portable/*.py"), *package.glob("models/**/*.py")]
    quoted = {word for file in files for word in re.findall(r'"(?:com\.microsoft:)?([A-Z]\w+)"', file.read_text())}
    used = quoted & {schema.name for schema in onnxruntime().capi._pybind_state.get_all_operator_schema()}
    assert len(used) > 50
    only_recognised = {"TopK", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QAttention"}  # in others' files
    assert used - operators - only_recognised == {"MatMulInteger", "MatMulIntegerToFloat", "QuantizeLinear"}  # CPU only


@pytest.mark.parametrize(
    ("model_type", "settings", "needed"),
    [
        ("llama", {"precision": "int4"}, ["quantised products"]),
        ("gemma2", {"head_dim": 256}, ["with a window", "with a soft cap", "with wide heads"]),
        ("mixtral", {"precision": "int8"}, ["quantised products", "quantised experts"]),
        ("qwen3_5_text", {}, ["causal convolution", "gated delta rule"]),
        ("t5", {}, ["attention", "with a bias", "cross-attention"]),
    ],
)
def test_a_model_needs_only_its_own_families(gpu, monkeypatch, tmp_path, model_type, settings, needed):
    monkeypatch.setenv(verdicts.VARIABLE, "off")
    monkeypatch.setattr(families, "FAMILIES", FAMILIES)
    settings, task = dict(settings), TEXT2TEXT if model_type == "t5" else "text-generation"
    precision = settings.pop("precision", None)
    (save_t5 if model_type == "t5" else save_causal)(tmp_path / "model", model_type, **settings)
    pipe = build_pipeline(task, tmp_path / "model", device="cuda", precision=precision, threads=1)
    found = [
        name.removeprefix("cached attention ") for name in families.needed_by(pipe.model._graph_folder.glob("*.onnx"))
    ]
    assert set(found) == {BASICS, "cached attention", *needed}
    assert "cuda" not in gpu.graphs


def test_outcomes_are_remembered_for_a_driver_and_a_runtime(gpu, monkeypatch, tiny_llama, tmp_path):
    assert load(tiny_llama, device="auto").device == "cuda:0"
    trial_graphs = gpu.graphs.count("cuda")
    assert trial_graphs == 4
    new_process(gpu)
    load(tiny_llama, device="cuda")
    assert gpu.graphs == ["decoder"]

    def damage():
        for record in (tmp_path / "cache" / "gpu-checks").iterdir():
            record.write_text('{"basics": 1}')

    for change in (
        lambda: setattr(gpu.driver, "cuda_version", 13010),
        lambda: monkeypatch.setattr(onnxruntime(), "__version__", "9.9"),
        damage,
    ):
        change()
        new_process(gpu)
        gpu_check.require(GPU)
        assert gpu.graphs.count("cuda") == trial_graphs


def test_a_cache_that_cannot_be_written_costs_one_check_a_process(gpu, tmp_path):
    (tmp_path / "cache").touch()
    gpu_check.require(GPU)
    gpu_check.require(GPU)
    assert gpu.graphs.count("cuda") == 4


def test_wrong_basics_send_auto_to_the_cpu_and_are_an_error_on_cuda(gpu, tiny_llama, tmp_path):
    gpu.faults.append(WRONG_BASICS)
    for task, model in (("text-generation", tiny_llama), ("onnx-base", write(tmp_path / "linear.onnx"))):
        with pytest.warns(ModelyardWarning, match="Running on the CPU.*basics: wrong.*doctor --gpu"):
            assert build_pipeline(task, model).device == "cpu"
        with pytest.raises(DeviceError, match=r"cuda:0 failed its check.*basics: wrong"):
            build_pipeline(task, model, device="cuda")
    assert "decoder" not in gpu.graphs
    assert gpu.graphs.count("trial") == 1


def test_a_wrong_family_stops_only_the_models_that_need_it(gpu, tiny_llama, mixtral, tmp_path, monkeypatch):
    gpu.faults.append(WRONG_EXPERTS)
    assert load(tiny_llama, device="cuda").device == "cuda:0"
    with pytest.raises(DeviceError, match="experts: wrong"):
        load(mixtral, device="cuda")
    with pytest.warns(ModelyardWarning, match="Running on the CPU.*experts: wrong"):
        pipe = load(mixtral, device="auto")
    assert (pipe.device, pipe.model.precision) == ("cpu", "fp32")
    assert pipe("Hi", max_new_tokens=5) == load(mixtral)("Hi", max_new_tokens=5)

    with monkeypatch.context() as patch:
        patch.setenv(verdicts.VARIABLE, "off")
        load(mixtral, device="cuda").export(tmp_path / "export")
    with pytest.raises(DeviceError, match="experts: wrong"):  # an export for CUDA has no graph for the CPU
        load(tmp_path / "export", device="auto")


def test_an_error_is_tried_again_by_the_models_that_it_stops(gpu, tiny_llama, mixtral):
    gpu.faults.append(failing("MoE", "out of memory"))
    with pytest.raises(DeviceError, match=r"experts: did not run.*out of memory"):
        load(mixtral, device="cuda")
    gpu.faults.clear()
    new_process(gpu)
    load(tiny_llama, device="cuda")
    assert "cuda" not in gpu.graphs
    assert load(mixtral, device="cuda").device == "cuda:0"


def test_a_crash_fails_its_own_family_alone(gpu, monkeypatch):
    gpu.driver.attributes[20] = 0  # other processes may use it
    monkeypatch.setenv("CRASH_AT", "MoE")
    outcomes = gpu_check.run_again(0)
    assert [outcome.passed for outcome in outcomes.values()] == [True, False, True]
    assert "status -9" in outcomes["experts"].error
    assert not gpu.graphs


def test_a_check_that_hangs_is_given_up(gpu, monkeypatch):
    gpu.driver.attributes[20] = 0
    monkeypatch.setattr(verdicts, "_PATIENCE_SECONDS", 0.01)
    with pytest.raises(DeviceError, match=r"basics: did not run \(it took more than"):
        gpu_check.require(GPU)


def test_doctor_reports_each_family_and_replaces_what_was_remembered(gpu, mixtral, monkeypatch, capsys):
    gpu.faults.append(WRONG_EXPERTS)
    status, out = doctor(monkeypatch, capsys)
    assert status == 1
    assert re.search(
        r"Stand-in, compute capability 8\.6.*for CUDA 13\.0.*basics: agrees.*BROKEN: experts: wrong", out, re.S
    )
    assert out.count("BROKEN") == 1
    gpu.faults.clear()
    with pytest.raises(DeviceError, match="experts: wrong"):
        load(mixtral, device="cuda")
    assert doctor(monkeypatch, capsys)[0] == 0
    assert load(mixtral, device="cuda").device == "cuda:0"


@pytest.mark.parametrize(
    ("facts", "message"),
    [({"gpus": None}, "No NVIDIA driver"), ({"status": 803}, "error 803"), ({"cuda_version": 12040}, "Update the")],
)
def test_doctor_says_why_it_cannot_check(gpu, monkeypatch, capsys, facts, message):
    vars(gpu.driver).update(facts)
    status, out = doctor(monkeypatch, capsys)
    assert status == 1
    assert re.search(f"BROKEN: .*{message}", out)


def test_a_weight_that_no_kernel_can_index_keeps_a_model_off_the_gpu(gpu, tiny_llama, monkeypatch):
    monkeypatch.setenv(verdicts.VARIABLE, "off")
    monkeypatch.setattr(cuda, "MOST_ELEMENTS", 20_000)
    with pytest.raises(DeviceError, match="embed_tokens has 24,576 elements"):
        load(tiny_llama, device="cuda")


@pytest.mark.gpu
def test_a_real_gpu_passes():
    assert {name: str(outcome) for name, outcome in gpu_check.run_again(0).items() if not outcome.passed} == {}
