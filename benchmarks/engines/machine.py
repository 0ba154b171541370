"""The most that this machine can read and multiply: the best that torch, NumPy and ONNX Runtime reach."""

import math
import time
from collections.abc import Callable

import onnx.parser
import onnxruntime
import torch
from safetensors import safe_open

from benchmarks.engines.checkpoints import download

_SIDE = 2048
_READ = (65_536, 4096)  # floats: a gigabyte, far beyond any cache


class Machine:
    def __init__(self, model: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = model
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        text = '<ir_version: 10, opset_import: ["": 21]> g (float[m, k] a, float[k, n] b) => (float[m, n] c)'
        graph = onnx.parser.parse_model(text + "{ c = MatMul(a, b) }")
        self._product = onnxruntime.InferenceSession(graph.SerializeToString(), options)

    def rates(self) -> dict[str, float]:
        """Bytes, fp32 operations and int8 operations a second."""
        large, row, square = torch.ones(_READ), torch.ones(1, _READ[0]), torch.ones(_SIDE, _SIDE)
        integers = square.to(torch.int8)
        return {
            "bytes": large.nbytes / _quickest(large.sum, lambda: large @ large[0], *self._products(row, large)),
            "fp32": 2 * _SIDE**3 / _quickest(*self._products(square, square)),
            "int8": 2 * _SIDE**3 / _quickest(lambda: torch._int_mm(integers, integers)),
        }

    def _products(self, a: torch.Tensor, b: torch.Tensor) -> list[Callable[[], object]]:
        feeds = {"a": a.numpy(), "b": b.numpy()}
        return [lambda: a @ b, lambda: feeds["a"] @ feeds["b"], lambda: self._product.run(None, feeds)]

    def shapes(self) -> dict[str, int]:
        """The number of weights in each of the model's matrices."""
        with safe_open(download(self._model) / "model.safetensors", "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        return {name: math.prod(shape) for name, shape in shapes.items() if len(shape) == 2}


def _quickest(*ways: Callable[[], object]) -> float:
    seconds = []
    for way in ways:
        time.sleep(0.3)  # the other library's threads still spin
        for _ in range(10):
            start = time.perf_counter()
            way()
            seconds.append(time.perf_counter() - start)
    return min(seconds)
