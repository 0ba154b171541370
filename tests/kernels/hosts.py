"""Ways to run one operator: in ONNX Runtime itself, and in host.c under an emulator or a sanitizer."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from modelyard import kernels
from modelyard.config import LoadOptions
from modelyard.errors import ConfigError, ModelError
from modelyard.graphs.native.steps import step_row
from modelyard.kernels.build import HERE, SOURCES, compile_kernels
from modelyard.runtime.devices import CPU
from modelyard.runtime.session import Session

FOLDER = Path(__file__).parent
TENSOR = struct.Struct("19q")
STAND_IN = ["-mcpu=x86_64_v3", "-I", FOLDER / "avx512_stand_in"]

# Each one's target, instruction set, further flags, and the program that runs it.
PROGRAMS = {
    "neon-emulated": ("aarch64-linux-musl", "neon", [], ["qemu-aarch64", "-cpu", "neoverse-n1"]),
    "avx2-emulated": ("x86_64-linux-gnu", "avx2", [], ["qemu-x86_64", "-cpu", "Haswell-v4"]),
    "avx2-sanitized": ("x86_64-linux-gnu", "avx2", [], []),
    "avx512-stand-in-sanitized": ("x86_64-linux-gnu", "avx512", STAND_IN, []),
}
HOSTS = ["avx512", "avx2", "neon", *PROGRAMS]


class Host:
    def __call__(self, op, inputs, **settings):
        """One operator, as a Steps node of its own."""
        given = [array for array in inputs if array is not None]
        slots = iter(range(1, len(given) + 1))
        row = step_row(f"modelyard:{op}", 0, [-1 if array is None else next(slots) for array in inputs], settings)
        return self.steps(row[None], *given)

    def close(self):
        pass


class Runtime(Host):
    def __init__(self, name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(kernels.VARIABLE, name)
            try:
                self.library = kernels.support().library
            except ConfigError as error:
                pytest.skip(str(error))
        if not self.library:
            pytest.skip("there are no kernels for this platform")

    def steps(self, *inputs):
        feeds = {f"input{place}": array for place, array in enumerate(inputs)}
        ports = [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), None) for k, v in feeds.items()
        ]
        node = helper.make_node("Steps", feeds, ["y"], domain="modelyard")
        graph = helper.make_graph([node], "steps", ports, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("modelyard", 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
        return Session(model, CPU, LoadOptions(threads=2), [str(self.library)]).run(feeds)[0]


class Program(Host):
    def __init__(self, name, folder):
        triple, instruction_set, flags, runner = PROGRAMS[name]
        needed = runner[0] if runner else "gcc"
        if not (shutil.which(needed) and HERE == "linux-x86_64" and kernels.support().library):
            pytest.skip(f"it needs {needed}, on Linux with AVX2")
        program, sources = folder / "host", ["-I", SOURCES, FOLDER / "host.c", "-Werror", *flags]
        if runner:
            compile_kernels(triple, instruction_set, program, sources)
        else:  # zig's clang instruments the code, but has no runtime library for that. GCC's is compatible
            sanitized = ["-O0", "-Xclang", "-fsanitize=address", "-fsanitize=undefined", "-fsanitize-trap=undefined"]
            compile_kernels(triple, instruction_set, folder / "host.o", [*sources, *sanitized, "-r", "-fPIC"])
            subprocess.run(["gcc", "-fsanitize=address", folder / "host.o", "-o", program, "-lm"], check=True)
            assert b"__asan_report_load" in (folder / "host.o").read_bytes()
        self.process = subprocess.Popen([*runner, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def steps(self, *inputs):
        message = struct.pack("q", len(inputs))
        for array in inputs:
            element, sizes = helper.np_dtype_to_tensor_dtype(array.dtype), [*array.shape, *[0] * 16][:16]
            message += TENSOR.pack(element, array.ndim, *sizes, array.nbytes) + array.tobytes()
        self.process.stdin.write(message)
        self.process.stdin.flush()

        problem = self.process.stdout.read(256)
        assert problem, f"the host ended with status {self.process.wait()}"
        shape, result = self._receive()
        for array in inputs:
            _, data = self._receive()
            if data != array.tobytes():
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)
        if problem.rstrip(b"\0"):
            raise ModelError(problem.rstrip(b"\0").decode())
        return np.frombuffer(result, np.float32).reshape(shape)

    def _receive(self):
        _, rank, *sizes, count = TENSOR.unpack(self.process.stdout.read(TENSOR.size))
        return sizes[:rank], self.process.stdout.read(count)

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0  # the sanitizer reports leaks as it ends
