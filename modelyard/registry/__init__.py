"""Where classes are looked up by task and name."""

from modelyard.registry.registry import Entry, Registry, build_from_cfg

PIPELINES = Registry("pipelines", builtins="modelyard.pipelines")
MODELS = Registry("models", builtins="modelyard.models")
PREPROCESSORS = Registry("preprocessors", builtins="modelyard.preprocessors")

__all__ = ["MODELS", "PIPELINES", "PREPROCESSORS", "Entry", "Registry", "build_from_cfg"]
