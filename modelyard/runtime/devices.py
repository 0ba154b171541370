"""Device names, and whether a GPU can really be used."""

import contextlib
import functools
import io
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from modelyard.errors import DeviceError, warn
from modelyard.runtime import cuda
from modelyard.runtime.library import onnxruntime, wheel_conflict

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"

_LEAST_CAPABILITY = 7, 5
_ERRORS_ONLY = 3
_TRIAL = """<ir_version: 10, opset_import: ["": 21]> trial (float[4, 4, 4] x) => (float[] y) {
    product = MatMul(x, x)
    convolved = Conv(product, x)
    y = ReduceMax(convolved)
}"""


class Device(NamedTuple):
    kind: Literal["cpu", "cuda"]
    number: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.number}"


CPU = Device("cpu")


def parse_device(name: object) -> Device | None:
    """The device that a name stands for, or None for `auto`. A number is read as in transformers."""
    if type(name) is int and name >= -1:
        return CPU if name == -1 else Device("cuda", name)
    match = re.fullmatch(r"auto|cpu(?::\d+)?|(?P<gpu>cuda|gpu)(?::(?P<number>\d+))?", str(name or "auto").lower())
    if match is None or name == 0:
        raise DeviceError(f"Unknown device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if match["gpu"]:
        return Device("cuda", int(match["number"] or 0))
    return None if match[0] == "auto" else CPU


def choose_device(name: object, *, auto_gpu: bool = True) -> Device:
    """Resolve a device's name. Only `auto` may fall back, and it looks for a GPU only if `auto_gpu` is set."""
    device = parse_device(name)
    if device is None:
        if not auto_gpu or not _has_gpu():
            return CPU
        if problem := gpu_problem():
            warn(f"Running on the CPU, though this machine has a GPU. {problem}")
            return CPU
        return Device("cuda")
    if device.kind == "cuda" and (problem := gpu_problem(device.number)):
        raise DeviceError(f"Cannot use device {name!r}. {problem}")
    return device


def wants_cuda(providers: Sequence[str | tuple[str, Any]] | None) -> bool:
    """Whether the user's choice of providers leaves `auto` free to take a GPU."""
    return not providers or CUDA_PROVIDER in [entry if isinstance(entry, str) else entry[0] for entry in providers]


def gpu_problem(index: int = 0) -> str | None:
    """What keeps graphs from running on that GPU, or None if nothing does."""
    try:
        problem = _unsupported(index) or _trial_problem(index)
    except DeviceError as error:
        problem = str(error)
    return problem and "\n".join(filter(None, [problem, wheel_conflict()]))


def cuda_major() -> int:
    """The major version of CUDA that ONNX Runtime was built for."""
    return int((onnxruntime().cuda_version or "0").partition(".")[0])


@functools.cache
def prepare_cuda() -> None:
    """Before a process's first CUDA session."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints the libraries that it does not find
        onnxruntime().preload_dlls()
    # A session with a `device_id` makes the process's logger warn that CUDA is no plugin. Its own level is not asked.
    onnxruntime().set_default_logger_severity(_ERRORS_ONLY)


def _has_gpu() -> bool:
    """A driver that is there and fails counts, since its owner will want to know."""
    try:
        return bool(cuda.count())
    except DeviceError:
        return True


def _unsupported(index: int) -> str | None:
    if (count := cuda.count()) is None:
        return "No NVIDIA driver was found: install one, or use device='cpu'."
    if index >= count:
        return f"The NVIDIA driver sees {count} GPU(s), so there is no GPU {index}. Check CUDA_VISIBLE_DEVICES."
    if CUDA_PROVIDER not in onnxruntime().get_available_providers():
        return "This build of ONNX Runtime has no CUDA support: it comes with onnxruntime-gpu."
    major, gpu, newest = cuda_major(), cuda.describe(index), cuda.newest_cuda()
    if major >= 13 and gpu.capability < _LEAST_CAPABILITY:  # this comes first, since no driver would help
        found, least = ("{}.{}".format(*each) for each in (gpu.capability, _LEAST_CAPABILITY))
        return f"{gpu.name} has compute capability {found}, and CUDA {major} needs {least}. Use device='cpu'."
    if newest[0] < major:
        return (
            f"The NVIDIA driver supports CUDA {newest[0]}.{newest[1]}, and ONNX Runtime needs CUDA {major}. "
            f"Update the driver{' to release 580 or later' * (major == 13)}."
        )
    return None


@functools.cache
def _trial_problem(index: int) -> str | None:
    """With a library missing, ONNX Runtime hands back a CPU session. It looks for cuDNN only when a node needs it."""
    from onnx.parser import parse_model

    remedy = 'run pip install ".[cuda]" in a clone of modelyard.'
    try:
        prepare_cuda()
        providers = [(CUDA_PROVIDER, {"device_id": index})]
        session = onnxruntime().InferenceSession(
            parse_model(_TRIAL).SerializeToString(), None, providers, enable_fallback=0
        )
        if CUDA_PROVIDER not in session.get_providers():
            return f"CUDA's libraries did not load: {remedy}"
        session.run(None, {"x": np.ones((4, 4, 4), np.float32)})
    except Exception as error:
        return f"A small graph failed on GPU {index}: {str(error).strip()}\nIf cuDNN or cuBLAS is missing, {remedy}"
    return None
