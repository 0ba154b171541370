"""A stand-in for a GPU: a driver whose memory is the host's, and a CUDA provider that runs on the CPU's kernels.

Run as a module, it is the check's worker on such a GPU, and dies at the operator that CRASH_AT names.
"""

import ctypes
import functools
import os
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from modelyard.gpu_check import verdicts
from modelyard.runtime import cuda, devices
from modelyard.runtime.library import onnxruntime


def _put(reference, value):
    reference._obj.value = value
    return 0


class Driver:
    """With `exclusive`, the check runs in the test's own process."""

    def __init__(self, gpus=1, cuda_version=13000, capability=(8, 6), exclusive=True, status=0, memory=8 * 10**9):
        self.gpus, self.cuda_version, self.status, self.memory = gpus, cuda_version, status, memory
        self.attributes = {20: 3 * exclusive, 75: capability[0], 76: capability[1]}
        self.blocks, self.pushed = {}, 0

    def cuInit(self, flags):
        return self.status or (0 if self.gpus else 100)

    def cuGetErrorString(self, code, text):
        return _put(text, {2: b"out of memory", 803: b"unsupported display driver"}[code])

    def cuDeviceGetCount(self, count):
        return _put(count, self.gpus)

    def cuDriverGetVersion(self, version):
        return _put(version, self.cuda_version)

    def cuDeviceGet(self, device, index):
        return _put(device, index)

    def cuDeviceGetName(self, name, length, device):
        name.value = b"Stand-in"
        return 0

    def cuDeviceTotalMem_v2(self, size, device):
        return _put(size, self.memory)

    def cuDeviceGetAttribute(self, value, attribute, device):
        return _put(value, self.attributes[attribute])

    def cuDevicePrimaryCtxRetain(self, context, device):
        return _put(context, 1 + device)

    def cuCtxPushCurrent_v2(self, context):
        self.pushed += 1
        return 0

    def cuCtxPopCurrent_v2(self, context):
        self.pushed -= 1
        return 0

    def cuMemAlloc_v2(self, pointer, size):
        assert self.pushed
        assert isinstance(size, ctypes.c_size_t)  # a plain int would be cut to 32 bits
        if size.value > self.memory:
            return 2
        block = np.full(size.value, 255, np.uint8)  # NaNs
        self.blocks[block.ctypes.data] = block
        return _put(pointer, block.ctypes.data)

    def cuMemFree_v2(self, pointer):
        assert self.pushed
        self.blocks.pop(pointer.value, None)  # one may be left from an earlier test's driver
        return 0


def pretend_driver(monkeypatch, **facts):
    driver = Driver(**facts)
    monkeypatch.setattr(cuda, "_driver", lambda: None if driver.gpus is None else driver)
    monkeypatch.setattr(cuda, "_context", functools.cache(cuda._context.__wrapped__))
    return driver


def pretend_gpu(monkeypatch, *faults, **facts):
    """Each fault is given every node of a graph for CUDA, to change it or to raise.

    Returns the `driver`, the `faults`, the `graphs` that were opened for CUDA, and the `sizes` of what was bound.
    """
    ort, real = onnxruntime(), onnxruntime().InferenceSession
    gpu = SimpleNamespace(driver=pretend_driver(monkeypatch, **facts), faults=list(faults), graphs=[], sizes=[])

    class OnCuda(real):
        def get_providers(self):
            return [devices.CUDA_PROVIDER, devices.CPU_PROVIDER]

        def io_binding(self):
            binding = super().io_binding()
            for method in ("bind_input", "bind_output"):
                setattr(binding, method, functools.partial(bind, getattr(type(binding), method), copy(binding)))
            return binding

    def copy(binding):
        """It shares the native binding, and spares `binding` a reference to itself."""
        twin = object.__new__(type(binding))
        vars(twin).update(vars(binding))
        return twin

    def bind(method, binding, name, kind, number, dtype, shape, address):
        gpu.sizes.append(int(np.prod(shape)))
        method(binding, name, "cpu", 0, dtype, shape, address)

    def open_session(graph, options=None, providers=(), **keywords):
        if devices.CUDA_PROVIDER not in dict(providers):
            return real(graph, options, providers, **keywords)
        model = onnx.load(graph) if isinstance(graph, Path) else onnx.load_from_string(graph)
        gpu.graphs.append(model.graph.name)
        for node in model.graph.node:
            for fault in gpu.faults:
                fault(node)
        return OnCuda(model.SerializeToString(), options, [devices.CPU_PROVIDER])

    monkeypatch.setattr(ort, "InferenceSession", open_session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [devices.CUDA_PROVIDER, devices.CPU_PROVIDER])
    monkeypatch.setattr(ort, "cuda_version", "13.0")
    monkeypatch.setattr(devices, "_trial_problem", functools.cache(devices._trial_problem.__wrapped__))
    monkeypatch.setattr(verdicts, "_remembered", functools.cache(verdicts._remembered.__wrapped__))
    monkeypatch.setattr(verdicts, "_WORKER", __name__)
    return gpu


def wrong(operator, **attributes):
    """A fault: that operator's nodes get other attributes."""

    def change(node):
        if node.op_type == operator:
            kept = [each for each in node.attribute if each.name not in attributes]
            node.ClearField("attribute")
            node.attribute.extend([*kept, *(onnx.helper.make_attribute(*pair) for pair in attributes.items())])

    return change


def failing(operator, message):
    def refuse(node):
        if node.op_type == operator:
            raise RuntimeError(message)

    return refuse


if __name__ == "__main__":

    def crash(node):
        if node.op_type == os.environ["CRASH_AT"]:
            os.kill(os.getpid(), signal.SIGKILL)

    pretend_gpu(pytest.MonkeyPatch(), crash)
    runpy.run_module("modelyard.gpu_check", run_name="__main__")
