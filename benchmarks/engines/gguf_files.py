"""The GGUF files that llama.cpp, its server and OpenVINO GenAI open."""

import ctypes
from pathlib import Path

from benchmarks.engines.checkpoints import converted, download


def gguf_file(model: str, precision: str, *, pure: bool = False) -> Path:
    """Unless it is `pure`, llama.cpp keeps the head of a 4-bit file in more bits."""

    def write(path: Path) -> None:
        from benchmarks.engines.gguf import write_gguf  # imports torch, whose threads would join the engine's

        write_gguf(download(model), path)

    def quantise(path: Path) -> None:
        import llama_cpp

        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype, parameters.pure = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{precision}"), pure
        if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "F32")), bytes(path), ctypes.byref(parameters)):
            raise RuntimeError(f"llama.cpp could not quantise {model} to {precision}")

    name = f"{precision}-pure.gguf" if pure else f"{precision}.gguf"
    return converted(model, "llama-cpp-python", name, write if precision == "F32" else quantise)
