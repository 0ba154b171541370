"""ModelScope's registry and pipeline API, on ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from modelyard import moved
from modelyard.errors import ModelyardError, ModelyardWarning
from modelyard.tasks import InputKind, Inputs, OutputKeys, Tasks

if TYPE_CHECKING:
    from modelyard import integrations, tuning
    from modelyard.models import Model
    from modelyard.pipelines import Pipeline, build_pipeline, pipeline
    from modelyard.preprocessors import Preprocessor
    from modelyard.verification import verify

__version__ = "0.1.0"

moved.install()

__all__ = [
    "InputKind",
    "Inputs",
    "Model",
    "ModelyardError",
    "ModelyardWarning",
    "OutputKeys",
    "Pipeline",
    "Preprocessor",
    "Tasks",
    "build_pipeline",
    "integrations",
    "pipeline",
    "tuning",
    "verify",
]

# Imported on first use, so that `import modelyard` costs a few milliseconds.
_HOMES = {
    "Model": "models",
    "Pipeline": "pipelines",
    "Preprocessor": "preprocessors",
    "build_pipeline": "pipelines",
    "pipeline": "pipelines",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name in ("integrations", "tuning"):
        return import_module(f"modelyard.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'modelyard' has no attribute {name!r}")
    return getattr(import_module(f"modelyard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
