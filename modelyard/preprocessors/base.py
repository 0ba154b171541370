"""The base of every preprocessor, and how a config's `preprocessor` section is built."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

from modelyard.errors import ConfigError, RegistryError, suggest
from modelyard.hub import Repository
from modelyard.models.choice import choose_task
from modelyard.models.source import open_source
from modelyard.registry import PREPROCESSORS, build_from_cfg, known_keys
from modelyard.registry.arguments import from_folder, offered
from modelyard.registry.tasks import task_named

_WEIGHT_SUFFIXES = (".bin", ".ckpt", ".data", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth", ".safetensors")


class Preprocessor:
    """Turns one input into what a pipeline's `forward` takes. Arrays carry a leading axis of 1.

    Register a subclass in `PREPROCESSORS`, under a field such as `nlp`. Its constructor receives the other keys of its
    config entry, and the model's folder if it has a parameter `model_dir`.
    """

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self.model_dir = None if model_dir is None else str(model_dir)
        self.options = options

    def __call__(self, data: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], *, task: str | None = None, **options: Any) -> Self:
        """Load from a hub id or a folder, without fetching the weights.

        Called on a subclass, it makes that class. Otherwise the folder's `configuration.json` or its task chooses one.
        """
        where: dict[str, Any] = {key: options.pop(key) for key in ("revision", "local_files_only") if key in options}
        source = open_source({"source": name_or_path, **where})
        if cls is Preprocessor:
            task = task or choose_task(source)
            *before, last = steps_from_folder(source.folder_config.preprocessor, task) or [{"type": task}]
        else:
            before, last = [], {"type": cls}
        made: Self = build_preprocessor([*before, {**last, **options}], task, source.repository)
        return made

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        """Which of a repository's files to download and to save: by default, all but weights."""
        return [name for name in repository.files if not name.endswith(_WEIGHT_SUFFIXES)]


class Chain(Preprocessor):
    """Runs steps in order. Options go to the last."""

    def __init__(self, steps: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.steps = list(steps)

    def __call__(self, data: Any, **options: Any) -> Any:
        for step in self.steps[:-1]:
            data = step(data)
        return self.steps[-1](data, **options)


def steps_of(preprocessor: Callable[..., Any] | None) -> list[Callable[..., Any]]:
    return preprocessor.steps if isinstance(preprocessor, Chain) else [] if preprocessor is None else [preprocessor]


def build_preprocessor(steps: Sequence[Any], task: str | None, repository: Repository | None) -> Any:
    """Each step is a mapping with a `type`, or something that can be called already."""
    built = [part for step in steps for part in steps_of(_build_step(step, task, repository))]
    return Chain(built) if len(built) > 1 else next(iter(built), None)


def steps_from_folder(steps: Sequence[Mapping[str, Any]], task: str | None) -> list[dict[str, Any]]:
    """The steps of a model folder's `configuration.json`, less the keys that mean nothing here."""
    return [{**from_folder(_class_of(step, task), step), "type": step["type"]} for step in steps if "type" in step]


def _build_step(step: Any, task: str | None, repository: Repository | None) -> Any:
    if isinstance(step, type) and issubclass(step, Preprocessor):
        step = {"type": step}
    if not isinstance(step, Mapping):
        if not callable(step):
            raise ConfigError(f"A preprocessor is a name, a mapping with a 'type', or a callable; not {step!r}.")
        return step
    cls = _class_of(step, task)
    if cls.__init__ is Preprocessor.__init__ and (unused := sorted(step.keys() - {"type", "model_dir"})):
        raise ConfigError(f"{cls.__name__} has no argument {unused[0]!r}.")
    defaults = offered(cls, model_dir=str(repository.folder)) if repository and "model_dir" not in step else {}
    if repository and defaults and hasattr(cls, "files"):
        repository.fetch(cls.files(repository))
    with repository.needing_files() if repository else nullcontext():
        return build_from_cfg({**step, "type": cls}, PREPROCESSORS, default_args=defaults)


def _class_of(step: Mapping[str, Any], task: str | None) -> Any:
    """Look in the task's own field first, and then in the others."""
    name = step.get("type")
    if isinstance(name, type):
        return name
    if not isinstance(name, str):
        raise ConfigError(f"The preprocessor {dict(step)} needs a 'type'.")
    fields = PREPROCESSORS.modules
    for field in (task_named(task).input.field, *fields):
        if name in fields.get(field, ()):
            return fields[field][name]
    names = [name for group in fields.values() for name in group]
    raise RegistryError(f"{name!r} is not a registered preprocessor. {suggest(name, names)}")
