"""NVIDIA's driver and libraries, called directly: what a GPU is, and memory on it."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from modelyard.errors import DeviceError

MOST_ELEMENTS = 2**31 - 2**16
"""Of any tensor. Kernels index with 32 bits, round their threads up to whole blocks, and do not check."""

_NO_DEVICE = 100
_COMPUTE_MODE, _MAJOR, _MINOR = 20, 75, 76  # attributes of a device


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # all of it, in bytes. Asking for the free part would need a context
    exclusive: bool  # whether only one process at a time may use it


class Memory:
    """Bytes on a GPU, which go back to the driver with this object. ONNX Runtime's own would stay in its arena."""

    def __init__(self, index: int, size: int) -> None:
        pointer = ctypes.c_uint64()
        with _current(index):
            _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
        self.address = pointer.value
        weakref.finalize(self, _free, index, pointer).atexit = False


def count() -> int | None:
    """The driver's own count, or None with no driver. ONNX Runtime lists CUDA as available even with no GPU."""
    if (driver := _driver()) is None:
        return None
    if driver.cuInit(0) == _NO_DEVICE:
        return 0
    _call("cuInit", 0)
    return _number("cuDeviceGetCount")


def describe(index: int) -> Gpu:
    device, name, size = _number("cuDeviceGet", index), ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceTotalMem_v2", ctypes.byref(size), device)
    mode, major, minor = (_number("cuDeviceGetAttribute", each, device) for each in (_COMPUTE_MODE, _MAJOR, _MINOR))
    return Gpu(name.value.decode(errors="replace"), (major, minor), size.value, mode != 0)


def newest_cuda() -> tuple[int, int]:
    """The newest version that the driver supports."""
    major, rest = divmod(_number("cuDriverGetVersion"), 1000)
    return major, rest // 10


def versions(major: int) -> dict[str, str]:
    """Of the driver, and of the libraries for that major version of CUDA, once ONNX Runtime has loaded them."""
    release = ctypes.create_string_buffer(b"unknown", 96)
    if (nvml := _library("libnvidia-ml.so.1", "nvml.dll")) and not nvml.nvmlInit_v2():
        nvml.nvmlSystemGetDriverVersion(release, len(release))
        nvml.nvmlShutdown()
    cublas = _library(f"libcublasLt.so.{major}", f"cublasLt64_{major}.dll")
    cudnn = _library("libcudnn.so.9", "cudnn64_9.dll")
    return {
        "driver": "{}, for CUDA {}.{}".format(release.value.decode(), *newest_cuda()),
        "cuBLAS": str(cublas.cublasLtGetVersion()) if cublas else "not found",
        "cuDNN": str(cudnn.cudnnGetVersion()) if cudnn else "not found",
    }


@functools.cache
def _driver() -> ctypes.CDLL | None:
    return _library("libcuda.so.1", "nvcuda.dll")


def _library(name: str, on_windows: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(on_windows if sys.platform == "win32" else name)
    except OSError:
        return None


def _call(function: str, *arguments: object) -> None:
    driver = _driver()
    if driver is None:
        raise DeviceError("There is no NVIDIA driver.")
    if code := getattr(driver, function)(*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(code, ctypes.byref(text))
        raise DeviceError(f"The NVIDIA driver reports error {code}: {(text.value or b'unknown').decode()}.")


def _number(function: str, *arguments: int) -> int:
    result = ctypes.c_int()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """The primary one, which ONNX Runtime's kernels run in."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _number("cuDeviceGet", index))
    return context


@contextlib.contextmanager
def _current(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _free(index: int, pointer: ctypes.c_uint64) -> None:
    with contextlib.suppress(DeviceError), _current(index):  # after a fork or a kernel's fault, every call fails
        _call("cuMemFree_v2", pointer)
