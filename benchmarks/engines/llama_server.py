"""The model file for llama.cpp's server, which is a program of its own."""

from benchmarks.engines.gguf_files import gguf_file


class Converter:
    def __init__(self, model: str, threads: int) -> None:
        self._model = model

    def convert(self) -> str:
        return str(gguf_file(self._model, "F32"))
