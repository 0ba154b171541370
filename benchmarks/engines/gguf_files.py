"""The GGUF files that llama.cpp, its server and OpenVINO GenAI open."""

import ctypes
from pathlib import Path

from benchmarks.engines.checkpoints import converted, download


def gguf_file(model: str, precision: str) -> Path:
    def write(path: Path) -> None:
        from benchmarks.engines.gguf import write_gguf  # imports torch, whose threads would join the engine's

        write_gguf(download(model), path)

    def quantise(path: Path) -> None:
        import llama_cpp

        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{precision}")
        if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "F32")), bytes(path), ctypes.byref(parameters)):
            raise RuntimeError(f"llama.cpp could not quantise {model} to {precision}")

    return converted(model, "llama-cpp-python", f"{precision}.gguf", write if precision == "F32" else quantise)
