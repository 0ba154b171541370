"""The engines that generate text, and which peers each of modelyard's precisions must beat."""

from collections.abc import Iterable, Mapping

from benchmarks import machine
from benchmarks.harness import Engine

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
BITS = {"fp32": 16, "int8": 8, "int4": 4}  # 16-bit peers count against fp32
MOST_KL = {"int8": 0.01, "int4": 0.15}
NO_DRAFTS, NO_REUSE = {"prompt_lookup_num_tokens": 0}, {"prefix_cache_mb": 0}

_PRECISION_BITS = {"fp32": 32, "F16": 16, "Q8_0": 8, "int8": 8, "Q4_0": 4, "int4": 4}
_GGUF_READERS = ("llama_cpp_python", "openvino_genai")


def ours(precision: str, label: str = "", **options: str | int) -> Engine:
    name = f"modelyard-{precision}-{label}".rstrip("-")
    return Engine(name, "modelyard:Generator", {"precision": precision, **NO_DRAFTS, **NO_REUSE, **options})


def peer(name: str, module: str, precision: str, *, lookup: bool = False) -> Engine:
    label, kind = ("-lookup", "LookupGenerator") if lookup else ("", "Generator")
    return Engine(f"{name}-{precision.lower()}{label}", f"{module}:{kind}", {"precision": precision})


OURS = {precision: ours(precision) for precision in BITS}
PORTABLE = [ours(precision, "portable", kernels="portable") for precision in ("fp32", "int8")]
FORCED_AVX2 = [
    Engine(f"{engine.name}-avx2", engine.adapter, engine.options, {"MODELYARD_KERNELS": "avx2"})
    for engine in OURS.values()
    if machine.has_avx512_vnni()
]
REFERENCE = Engine("transformers", "transformers:Generator")
LLAMA_CPP = {precision: peer("llama.cpp", "llama_cpp", precision) for precision in ("F16", "Q8_0", "Q4_0")}
OPENVINO = {precision: peer("openvino", "openvino_genai", precision) for precision in LLAMA_CPP}
GENAI = {precision: peer("onnxruntime-genai", "onnxruntime_genai", precision) for precision in BITS}
CTRANSLATE2 = peer("ctranslate2", "ctranslate2", "int8")


def bits(engine: Engine) -> int:
    return _PRECISION_BITS[engine.options["precision"]]


PEERS = sorted([*LLAMA_CPP.values(), *OPENVINO.values(), *GENAI.values(), CTRANSLATE2], key=bits, reverse=True)


def rivals(precision: str, peers: Iterable[Engine], divergences: Mapping[str, float]) -> list[str]:
    """The peers of that quality or better. `divergences` has each engine's KL, where it is known."""
    most = max(MOST_KL.get(precision, 0), divergences.get(OURS[precision].name, 0))

    def counts(engine: Engine) -> bool:
        if bits(engine) >= 16 or (bits(engine) == BITS[precision] and engine.package in _GGUF_READERS):
            return True
        if precision in MOST_KL and engine.name in divergences:
            return divergences[engine.name] <= most
        return bits(engine) >= BITS[precision]

    return [engine.name for engine in peers if counts(engine)]
