"""The model file for llama.cpp's server, which is a program of its own and so needs the tokenizer too."""

from benchmarks.engines.checkpoints import converted, download
from benchmarks.engines.gguf import write_gguf


class Converter:
    def __init__(self, model: str, threads: int) -> None:
        self._model = model

    def convert(self) -> str:
        checkpoint = download(self._model)
        return str(
            converted(self._model, "gguf", "F32.gguf", lambda path: write_gguf(checkpoint, path, with_tokenizer=True))
        )
