"""Modules that have moved. Pickles and configs name their old paths, so those can still be imported."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each package, the modules that it had and their paths now. Braces stand for the old name.
_MOVES = {
    "": {"ranks": "models.backends.ranks"},
    "models": {
        "bert gpt2 gpt3 llama mistral qwen t5 whisper": "models.architectures.{}",
        "graph_model": "models.backends.onnx.{}",
        "onnx_encoder": "models.backends.onnx.exported_encoder",
        "pytorch": "models.backends.pytorch",
        "rank_folder": "pipelines.distributed",
        "speech_file": "pipelines.tasks.speech.single_file.pipeline",
        "split": "models.architectures.gpt2 models.architectures.gpt3",
    },
    "models.pytorch": {"architectures": "models.backends.pytorch.auto_models", "module": "models.backends.pytorch.{}"},
    "pipelines": {
        "feature_extraction onnx_base sentence_embedding text2text_generation text_generation": "pipelines.tasks.{}",
        "gpt3_generation": "pipelines.tasks.text_generation",
        "speech_file": "pipelines.tasks.speech.single_file.pipeline",
        "speech_recognition": "pipelines.tasks.speech.recognition",
    },
    "preprocessors": {"chat jieba tokenizer": "preprocessors.text.{}", "log_mel": "preprocessors.audio.{}"},
}
_NEW_PATHS = {
    ".".join(filter(None, ["modelyard", package, name])): new.format(name).split()
    for package, moves in _MOVES.items()
    for names, new in moves.items()
    for name in names.split()
}


class _Importer:
    """Python asks this last, after it has found no file of that name."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _NEW_PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for path in _NEW_PATHS[module.__name__]:
            new = importlib.import_module(f"modelyard.{path}")
            vars(module).update({name: value for name, value in vars(new).items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_Importer())
