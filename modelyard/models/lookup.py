"""From a config's `model` section to the model's files, and to the class that loads them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelyard.config import FolderConfig, SourceOptions, check
from modelyard.config.folder import FILE_NAME
from modelyard.errors import ModelError, blaming
from modelyard.files import read_settings
from modelyard.hub import Repository, open_repository
from modelyard.registry import MODELS
from modelyard.tasks import SPECS, Tasks, canonical

CONFIG_NAME = "config.json"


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
        return named if named in tasks or not tasks else min(tasks, key=lambda task: [*SPECS, task].index(task))

    def model_class(self, task: str | None) -> Any:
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
        if self.asked.type:
            return self.asked.type
        kind = self.folder_config.model.get("type")
        if not kind or (task and not self.folder_config.serves(task)):
            kind = read_settings(self.repository.folder / CONFIG_NAME, optional=True).get("model_type") or kind
        return str(kind) if kind else None


def open_source(section: Mapping[str, Any], origin: str = "from_pretrained", prefix: str = "") -> Source:
    where = {key: value for key, value in section.items() if key in SourceOptions.model_fields}
    if isinstance(where.get("source"), os.PathLike):
        where["source"] = str(Path(where["source"]).expanduser().absolute())
    asked = check(SourceOptions, where, origin=origin, prefix=prefix)
    repository = open_repository(asked.source or "", revision=asked.revision, local_files_only=asked.local_files_only)
    repository.fetch([FILE_NAME, CONFIG_NAME])
    options = {key: value for key, value in section.items() if key not in where}
    return Source(repository, FolderConfig.read(repository.folder), asked, options)
