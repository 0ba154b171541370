from types import SimpleNamespace

import pytest

from modelyard import build_pipeline
from modelyard.errors import DeviceError, ModelyardWarning
from modelyard.runtime import library
from modelyard.runtime.devices import CPU, CPU_PROVIDER, CUDA_PROVIDER, Device, choose_device, parse_device
from tests.gpus import failing, pretend_gpu


@pytest.fixture
def machine(monkeypatch):
    """Pretend what the driver, the wheels and CUDA's libraries are like."""

    def pretend(gpus=1, providers=(CUDA_PROVIDER,), libraries=True, wheels=("onnxruntime-gpu",), faults=(), **facts):
        pretend_gpu(monkeypatch, *faults, gpus=gpus, **facts)
        if not libraries:
            on_cpu = SimpleNamespace(get_providers=lambda: [CPU_PROVIDER])
            monkeypatch.setattr(library.onnxruntime(), "InferenceSession", lambda *_, **__: on_cpu)
        monkeypatch.setattr(library.onnxruntime(), "get_available_providers", lambda: list(providers))
        monkeypatch.setattr(library, "installed_wheels", lambda: dict.fromkeys(wheels, "1.32"))

    return pretend


@pytest.mark.parametrize(
    ("name", "device"),
    [
        (None, None),
        ("auto", None),
        ("CPU", CPU),
        ("cpu:0", CPU),
        ("gpu", Device("cuda")),
        ("cuda:2", Device("cuda", 2)),
    ],
)
def test_names(name, device):
    assert parse_device(name) == device


@pytest.mark.parametrize("name", ["mps", "cuda:", "cuda:-1", "auto:1", -2, False])
def test_other_names_are_refused(name):
    with pytest.raises(DeviceError, match="Choose auto, cpu, cuda"):
        parse_device(name)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"gpus": None}, "No NVIDIA driver"),
        ({"gpus": 0}, "CUDA_VISIBLE_DEVICES"),
        ({"providers": ()}, "comes with onnxruntime-gpu"),
        ({"libraries": False}, r'pip install "\.\[cuda\]"'),
        ({"faults": [failing("Conv", "no libcudnn.so")]}, r"no libcudnn.so\nIf cuDNN or cuBLAS is missing, run pip"),
        ({"faults": [failing("ReduceMax", "no libcudnn.so")]}, "no libcudnn.so"),
        ({"cuda_version": 12040, "libraries": False}, r"supports CUDA 12\.4.*needs CUDA 13.*driver to release 580"),
        ({"cuda_version": 12040, "capability": (7, 0)}, r"compute capability 7\.0, and CUDA 13 needs 7\.5"),
        ({"status": 803}, "error 803: unsupported display driver"),
        ({"providers": (), "wheels": library.WHEELS}, "pip uninstall -y onnxruntime onnxruntime-gpu"),
    ],
)
def test_cuda_says_what_is_missing_before_the_model_is_looked_for(machine, tmp_path, state, message):
    machine(**state)
    with pytest.raises(DeviceError, match=message):
        build_pipeline("text-generation", tmp_path / "absent", device="cuda")


def test_a_gpu_past_the_last_is_refused(machine):
    machine(gpus=2)
    assert choose_device("gpu:1") == Device("cuda", 1)
    with pytest.raises(DeviceError, match="no GPU 2"):
        choose_device("cuda:2")


@pytest.mark.parametrize(("gpus", "device"), [(None, CPU), (0, CPU), (1, Device("cuda"))])
def test_auto_takes_a_gpu_where_there_is_one(machine, gpus, device):
    machine(gpus)
    assert choose_device("auto") == device


@pytest.mark.parametrize(("state", "message"), [({"libraries": False}, "libraries"), ({"status": 803}, "803")])
def test_auto_warns_when_it_passes_over_a_gpu(machine, state, message):
    machine(**state)
    with pytest.warns(ModelyardWarning, match=f"Running on the CPU.*{message}"):
        assert choose_device("auto") == CPU


def test_fp32_generation_is_refused_on_cuda_and_runs_on_the_cpu_under_auto(machine, tiny_llama):
    machine(providers=(CUDA_PROVIDER, CPU_PROVIDER))
    with pytest.raises(DeviceError, match="precision='fp16'"):
        build_pipeline("text-generation", tiny_llama, device="cuda", precision="fp32")
    assert build_pipeline("text-generation", tiny_llama, precision="fp32").device == "cpu"
