"""A bare ONNX Runtime session."""

from pathlib import Path

import numpy as np
import onnxruntime


class Graph:
    def __init__(self, model: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(Path(model), options, ["CPUExecutionProvider"])

    def repeat(self, feeds: dict[str, np.ndarray], calls: int) -> np.ndarray:
        for _ in range(calls):
            outputs = self._session.run(None, feeds)
        return outputs[0]
