"""Where classes are looked up by task and name."""

from modelyard.registry.registry import Entry, Registry, build_from_cfg

_BUILTINS = tuple(
    f"modelyard.{package}"
    for package in ("preprocessors", "models.architectures", "models.backends", "pipelines.tasks")
)

PIPELINES = Registry("pipelines", builtins=_BUILTINS)
MODELS = Registry("models", builtins=_BUILTINS)
PREPROCESSORS = Registry("preprocessors", builtins=_BUILTINS)

__all__ = ["MODELS", "PIPELINES", "PREPROCESSORS", "Entry", "Registry", "build_from_cfg"]
