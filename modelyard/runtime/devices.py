"""Device names, and whether a GPU can really be used."""

import contextlib
import ctypes
import functools
import io
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from modelyard.errors import DeviceError, warn
from modelyard.runtime.library import onnxruntime, wheel_conflict

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"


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
        if not auto_gpu or not _gpu_count():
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
    """What keeps that GPU from being used, or None if nothing does."""
    count = _gpu_count()
    if count is None:
        problem = "No NVIDIA driver was found: install one, or use device='cpu'."
    elif index >= count:
        problem = f"The NVIDIA driver sees {count} GPU(s), so there is no GPU {index}. Check CUDA_VISIBLE_DEVICES."
    elif CUDA_PROVIDER not in onnxruntime().get_available_providers():
        problem = "This build of ONNX Runtime has no CUDA support: it comes with onnxruntime-gpu."
    elif not _cuda_session_starts(index):
        problem = 'CUDA\'s libraries did not load: run pip install ".[cuda]" in a clone of modelyard.'
    else:
        return None
    return "\n".join(filter(None, [problem, wheel_conflict()]))


def gpu_memory(index: int) -> int:
    """A GPU's whole memory, in bytes. Asking for the free part would need a context on it."""
    driver, handle, size = _driver(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuDeviceGet(ctypes.byref(handle), index) or driver.cuDeviceTotalMem_v2(ctypes.byref(size), handle):
        raise DeviceError(f"The driver does not say how much memory GPU {index} has. Set attention_cache_mb.")
    return size.value


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def _gpu_count() -> int | None:
    """The driver's own count, or None with no driver. ONNX Runtime lists CUDA as available even with no GPU."""
    try:
        driver = _driver()
    except OSError:
        return None
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


@functools.cache
def _cuda_session_starts(index: int) -> bool:
    """Try a tiny graph: with a library missing, ONNX Runtime prints a complaint and hands back a CPU session."""
    ort = onnxruntime()
    from onnxruntime.datasets import get_example

    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        ort.preload_dlls()
        session = ort.InferenceSession(get_example("sigmoid.onnx"), providers=[(CUDA_PROVIDER, {"device_id": index})])
        return CUDA_PROVIDER in session.get_providers()
    return False
