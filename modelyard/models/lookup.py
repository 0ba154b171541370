"""From a config's `model` section to a loaded model: find the files, then the class."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelyard.config import FolderConfig, LoadOptions, SourceOptions, check
from modelyard.config.folder import FILE_NAME
from modelyard.errors import ModelError, RegistryError
from modelyard.files import read_settings
from modelyard.hub import Repository, open_repository
from modelyard.registry import MODELS, build_from_cfg
from modelyard.registry.arguments import from_folder, offered
from modelyard.tasks import SPECS, Tasks, canonical

CONFIG_NAME = "config.json"


@dataclass(frozen=True)
class Source:
    """A repository, with its small config files at hand and its weights not yet fetched."""

    repository: Repository
    folder_config: FolderConfig
    asked: SourceOptions
    options: dict[str, Any]  # the rest of the section

    def model_type(self, task: str | None) -> str | None:
        """The user's choice, else the folder's where that was made for this task, else the checkpoint's own."""
        folder = self.folder_config
        named = folder.model.get("type") if task is None or canonical(folder.task) in (None, task) else None
        kind = self.asked.type or named
        kind = kind or read_settings(self.repository.folder / CONFIG_NAME, optional=True).get("model_type")
        kind = kind or folder.model.get("type")
        return None if kind is None else str(kind)


@dataclass(frozen=True)
class ModelPlan:
    source: Source
    cls: Any

    def load(self, device: str | None) -> Any:
        source, repository = self.source, self.source.repository
        section = {key: value for key, value in source.folder_config.model.items() if key != "type"}
        options = {**from_folder(self.cls, section, LoadOptions.model_fields), **source.options}
        repository.fetch(self.cls.files(repository))
        arguments = {"type": self.cls, "model_dir": str(repository.folder), **options}
        model = build_from_cfg(arguments, MODELS, default_args=offered(self.cls, device=device))
        model.repository = repository
        pinned = {"source": repository.source, "revision": repository.revision}
        model.config = {**source.asked.model_dump(exclude_defaults=True), **pinned, **options}
        return model


def open_source(section: Mapping[str, Any], origin: str = "model", prefix: str = "") -> Source:
    where = {key: value for key, value in section.items() if key in SourceOptions.model_fields}
    if isinstance(where.get("source"), os.PathLike):
        where["source"] = str(Path(where["source"]).expanduser().absolute())
    asked = check(SourceOptions, where, origin=origin, prefix=prefix)
    repository = open_repository(asked.source or "", revision=asked.revision, local_files_only=asked.local_files_only)
    repository.fetch([FILE_NAME, CONFIG_NAME])
    options = {key: value for key, value in section.items() if key not in where}
    return Source(repository, FolderConfig.read(repository.folder), asked, options)


def task_of(source: Source, base: type = object) -> str | None:
    """The task that the folder names, else the first for which its type is registered as a subclass of `base`."""
    kind, named = source.model_type(None) or "", canonical(source.folder_config.task)
    tasks = [task for task, classes in MODELS.modules.items() if kind in classes and issubclass(classes[kind], base)]
    return named if named in tasks or not tasks else min(tasks, key=_seniority)


def model_class(source: Source, task: str | None) -> Any:
    kind = source.model_type(task)
    if kind is None:
        raise ModelError(
            f"{source.repository.source} is not a model folder: it has no {CONFIG_NAME} with a model_type, "
            f"and no {FILE_NAME} with a model.type."
        )
    try:
        return MODELS.require(kind, task or Tasks.text_generation)
    except RegistryError as error:
        note = source.folder_config.remote_code_note
        raise RegistryError(f"Cannot load {source.repository.source}: its type {error}{note}") from None


def _seniority(task: str) -> int:
    return [*SPECS, task].index(task)


def plan_model(section: Mapping[str, Any], task: str | None, base: type) -> ModelPlan:
    source = open_source(section)
    registered = any(base in names.values() for names in MODELS.modules.values())
    return ModelPlan(source, base if registered else model_class(source, canonical(task) or task_of(source, base)))
