"""The model file for llama.cpp's server, which is a program of its own. Writing it needs no llama.cpp."""

from benchmarks.engines.checkpoints import converted, download
from benchmarks.engines.gguf import write_gguf


class Converter:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        self._model, self._precision = model, precision

    def convert(self) -> str:
        model, precision = self._model, self._precision
        return str(converted(model, "gguf", f"{precision}.gguf", lambda to: write_gguf(download(model), to, precision)))
