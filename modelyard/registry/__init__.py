"""Where classes are looked up by task and name."""

from modelyard.registry.arguments import known_keys
from modelyard.registry.registry import MODELS, PIPELINES, PREPROCESSORS, TOOL_FORMATS, Entry, Registry, build_from_cfg
from modelyard.registry.tasks import has_head, register_task

__all__ = [
    "MODELS",
    "PIPELINES",
    "PREPROCESSORS",
    "TOOL_FORMATS",
    "Entry",
    "Registry",
    "build_from_cfg",
    "has_head",
    "known_keys",
    "register_task",
]
