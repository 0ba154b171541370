"""What another process, perhaps on another machine, needs to build a pipeline."""

import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from modelyard.config import read_config
from modelyard.integrations.ray.cluster import import_ray
from modelyard.pipelines import Pipeline, build_pipeline
from modelyard.registry import MODELS, PIPELINES, PREPROCESSORS
from modelyard.registry.tasks import DECLARED, task_named

_REGISTRIES = (PIPELINES, MODELS, PREPROCESSORS)
_PATH_KEYS = ("source", "draft_model", "tuning_results")


@dataclass(frozen=True)
class Recipe:
    imports: list[str]
    payload: bytes  # pickled apart, since its classes may come from modules that only `imports` can find
    device: Any
    threads: Any

    @classmethod
    def of(cls, config: Any = None, **keywords: Any) -> Self:
        """Takes the keywords of `build_pipeline`. A config file is read here, and need exist nowhere else."""
        user, _ = read_config(config)
        config = {key: value for key, value in user if key in user.model_fields_set}
        if user.model:
            config["model"] = _anchored_section(user.model)
        arguments = {**_anchored_section(keywords), "model": _anchored(keywords.get("model")), "config": config}
        words = set(_words(arguments))
        words |= {str(task_named(word).name) for word in words}
        tasks = {name: task for name, task in DECLARED.items() if name in words}
        payload = import_ray().cloudpickle.dumps((arguments, tasks, list(_classes(words))))
        device, threads = keywords.get("device") or user.device, keywords.get("threads") or user.model.get("threads")
        return cls(user.imports, payload, device, threads)

    def build(self) -> Pipeline:
        read_config({"imports": self.imports})
        arguments, tasks, classes = pickle.loads(self.payload)
        for number, group, name, registered in classes:
            _REGISTRIES[number].register_module(group, name, registered, force=True)
        DECLARED.update(tasks)
        return build_pipeline(**arguments)


def _anchored(source: Any) -> Any:
    """Workers have working directories of their own."""
    if isinstance(source, Mapping):
        return _anchored_section(source)
    is_here = isinstance(source, str | os.PathLike) and os.path.exists(source)  # noqa: PTH110
    return str(Path(source).absolute()) if is_here else source


def _anchored_section(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _anchored(value) if key in _PATH_KEYS else value for key, value in section.items()}


def _classes(words: set[str]) -> Iterator[tuple[int, str, str, Any]]:
    """The registered classes that a config may mean. Those of a script or a notebook pickle as their code."""
    for number, registry in enumerate(_REGISTRIES):
        for entry in registry.entries():
            if words & {entry.group, entry.name}:
                yield number, entry.group, entry.name, registry.get(entry.name, entry.group)


def _words(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _words(part)
