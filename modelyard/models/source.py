"""From a config's `model` section to the model's files, and to the class that loads them."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelyard.config import FolderConfig, SourceOptions, check
from modelyard.config.folder import FILE_NAME
from modelyard.config.paths import anchored_model, anchored_path
from modelyard.config.tuning_results import read_results
from modelyard.errors import ModelError, blaming, suggest
from modelyard.files import read_settings
from modelyard.hub import Repository, open_repository
from modelyard.hub.onnx_files import is_onnx, read_outline
from modelyard.registry import MODELS
from modelyard.tasks import SPECS, Tasks, canonical

CONFIG_NAME = "config.json"

ONNX_TYPE = "onnx"
"""The name of the model class, and of the pipeline if it needs its own, with which a task runs a ready ONNX file."""

TASK_KEY = "modelyard.task"
"""In an ONNX file's metadata, it names the file's task."""

_USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")
_SOURCE_WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")


@dataclass(frozen=True)
class Source:
    """A repository, with its small config files at hand and its weights not yet fetched."""

    repository: Repository
    folder_config: FolderConfig
    asked: SourceOptions
    options: dict[str, Any]  # the rest of the section

    @property
    def pinned(self) -> dict[str, Any]:
        """The keys that open this very version again."""
        asked = self.asked.model_dump(exclude_defaults=True)
        return {**asked, "source": self.repository.source, "revision": self.repository.revision}

    def task(self, base: type = object) -> str | None:
        """The task that the folder names, else the first for which its type is registered as a subclass of `base`."""
        kind, named = self._model_type(None), canonical(self.folder_config.task)
        tasks = [task for task, group in MODELS.modules.items() if kind in group and issubclass(group[kind], base)]
        if self._only_onnx and not self.asked.type and not self.folder_config.model.get("type"):
            tasks = [task for task in tasks if ONNX_TYPE in MODELS.modules[task] or not _builds_graphs(kind, task)]
            if named or not tasks:
                return named or self._task_of_graph()
        return named if named in tasks or not tasks else min(tasks, key=lambda task: [*SPECS, task].index(task))

    def runs_onnx(self, task: str | None) -> bool:
        """Whether a ready ONNX file is what runs for this task, because nothing else is named or could be built."""
        if self.asked.type or (self.folder_config.model.get("type") and self.folder_config.serves(task)):
            return bool(self._model_type(task) == ONNX_TYPE)
        if self.repository.graph or task == Tasks.onnx_base:
            return True
        kind, group = self._model_type(task), MODELS.modules.get(task or "", {})
        return self._only_onnx and ONNX_TYPE in group and (kind not in group or _builds_graphs(kind, task))

    def model_class(self, task: str | None) -> Any:
        if self.runs_onnx(task):
            if cls := MODELS.get(ONNX_TYPE, task or Tasks.onnx_base):
                return cls
            able = ", ".join(name for name, group in MODELS.modules.items() if ONNX_TYPE in group)
            raise ModelError(f"{task} cannot run the ONNX file {self.repository.source}. These tasks can: {able}.")
        kind = self._model_type(task)
        if isinstance(kind, type):
            return kind
        group = MODELS.modules.get(task or Tasks.text_generation, {})
        for cls in group.values():
            if hasattr(cls, "stands_in") and cls.stands_in(self, group.get(kind)):
                return cls
        if kind is None:
            raise ModelError(
                f"{self.repository.source} is not a model folder: it has no {CONFIG_NAME} with a model_type, "
                f"and no {FILE_NAME} with a model.type."
            )
        with blaming(f"Cannot load {self.repository.source}", self.folder_config.remote_code_note):
            return MODELS.require(kind, task or Tasks.text_generation)

    def _model_type(self, task: str | None) -> Any:
        """The user's choice, else the folder's where that was made for this task, else the checkpoint's own."""
        if self.asked.type or self.repository.graph:
            return self.asked.type
        kind = self.folder_config.model.get("type")
        if not kind or (task and not self.folder_config.serves(task)):
            kind = read_settings(self.repository.folder / CONFIG_NAME, optional=True).get("model_type") or kind
        return str(kind) if kind else None

    @property
    def _only_onnx(self) -> bool:
        if self.repository.graph:
            return True
        weights = any(map(_SOURCE_WEIGHTS.fullmatch, self.repository.files))
        return not weights and not self.folder_config.export and bool(_graphs(self.repository))

    def _task_of_graph(self) -> str:
        path = self.repository.folder / find_graph(self.repository)
        task = canonical(read_outline(path).metadata.get(TASK_KEY)) or Tasks.onnx_base
        if MODELS.get(ONNX_TYPE, task) is None:
            raise ModelError(
                f"{path} names its task as {task!r}, for which nothing here runs an ONNX file. "
                f"Install the plugin that adds it, or ask for the task {Tasks.onnx_base}."
            )
        return task


def open_source(section: Mapping[str, Any], origin: str = "from_pretrained", prefix: str = "") -> Source:
    where = {key: value for key, value in section.items() if key in SourceOptions.model_fields}
    if isinstance(where.get("source"), os.PathLike):
        where["source"] = anchored_path(where["source"], Path())
    asked = check(SourceOptions, where, origin=origin, prefix=prefix)
    options = anchored_model({key: value for key, value in section.items() if key not in where}, Path())
    if isinstance(options.get("tuning_results"), str):
        read_results(Path(options["tuning_results"]))  # a bad file is found before anything is downloaded
    if asked.local_files_only and (draft := options.get("draft_model")):
        draft = {"source": draft} if isinstance(draft, str) else draft
        if isinstance(draft, Mapping) and "source" in draft:
            options["draft_model"] = {"local_files_only": True, **draft}
    repository = open_repository(asked.source or "", revision=asked.revision, local_files_only=asked.local_files_only)
    repository.fetch([FILE_NAME, CONFIG_NAME])
    return Source(repository, folder_config_of(repository), asked, options)


def folder_config_of(repository: Repository) -> FolderConfig:
    """An ONNX file that was named by itself is not described by the folder that it happens to lie in."""
    return FolderConfig() if repository.graph else FolderConfig.read(repository.folder)


def find_graph(repository: Repository) -> str:
    """Fetch the ONNX file to run: the one that is named, else the only one, else the one in the usual place."""
    graphs = _graphs(repository)
    named = repository.graph or read_settings(repository.folder / CONFIG_NAME, optional=True).get("model_path")
    if named is not None:
        name = posixpath.normpath(str(named))
        repository.notice([name])
        if name not in repository.files:
            raise ModelError(f"{repository.source}: there is no file {named!r} within it. {suggest(name, graphs)}")
    elif usual := graphs if len(graphs) == 1 else [name for name in _USUAL_GRAPHS if name in graphs]:
        name = usual[0]
    elif graphs:
        hub = "hf://" if repository.revision and "://" not in repository.source else ""
        raise ModelError(
            f"{repository.source} holds {len(graphs)} ONNX files: {', '.join(graphs[:8])}. Name one as the model, "
            f"such as {hub}{repository.source}/{graphs[0]}, or as model_path in {CONFIG_NAME}."
        )
    else:
        raise ModelError(f"{repository.source} holds no .onnx file. `modelyard export` makes them from weights.")
    repository.fetch([name])
    return name


def _graphs(repository: Repository) -> list[str]:
    if saved := folder_config_of(repository).modelyard:
        repository.notice(saved.files)
    return sorted(filter(is_onnx, repository.files))


def _builds_graphs(kind: Any, task: str | None) -> bool:
    """Such a class needs source weights. Any other may well know what to do with an ONNX file."""
    return hasattr(MODELS.get(kind, task or ""), "recipes")
