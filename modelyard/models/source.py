"""From a config's `model` section to the model's files."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelyard.config import FolderConfig, LoadOptions, SourceOptions, check
from modelyard.config.folder import FILE_NAME
from modelyard.config.loading import AdapterSource, anchored_model, anchored_path
from modelyard.config.tuning_results import read_results
from modelyard.errors import ConfigError, HubError, ModelError, blaming, suggest
from modelyard.files import read_settings
from modelyard.hub import Repository, open_repository
from modelyard.hub.onnx_files import is_onnx
from modelyard.models.adapted import Adapted, open_base
from modelyard.models.lora import ADAPTER_CONFIG
from modelyard.models.weights import CONFIG_NAME as CONFIG_NAME
from modelyard.registry import MODELS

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
        if isinstance(self.repository, Adapted):
            asked["adapter"] = self.repository.pinned
        return {**asked, "source": self.repository.source, "revision": self.repository.revision}

    @property
    def checkpoint_config(self) -> dict[str, Any]:
        """An ONNX file that was named by itself is not described by the folder that it happens to lie in."""
        return {} if self.repository.graph else read_settings(self.repository.folder / CONFIG_NAME, optional=True)

    @property
    def has_weights(self) -> bool:
        return any(map(_SOURCE_WEIGHTS.fullmatch, self.repository.files))

    @property
    def has_only_onnx(self) -> bool:
        """Whether it is ready ONNX files that someone else exported, with nothing to build graphs from."""
        if self.repository.graph:
            return True
        return not self.has_weights and not self.folder_config.export and bool(_graphs(self.repository))

    def model_type(self, task: str | None) -> Any:
        """The user's choice, else the folder's where that was made for this task, else the checkpoint's own."""
        if self.asked.type or self.repository.graph:
            return self.asked.type
        kind = self.folder_config.model.get("type")
        if not kind or (task and not self.folder_config.has_model_for(task)):
            kind = self.checkpoint_config.get("model_type") or kind
        return str(kind) if kind else None


def open_source(section: Mapping[str, Any], origin: str = "from_pretrained", prefix: str = "") -> Source:
    where = {key: value for key, value in section.items() if key in SourceOptions.model_fields}
    if isinstance(where.get("source"), os.PathLike):
        where["source"] = anchored_path(where["source"], Path())
    if "adapter" in where:
        where |= anchored_model({"adapter": where["adapter"]}, Path())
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
    repository = _with_adapter(repository, asked)
    repository.fetch([FILE_NAME])
    return Source(repository, folder_config_of(repository), asked, options)


def _with_adapter(repository: Repository, asked: SourceOptions) -> Repository:
    """The adapter that is asked for, else the one that the repository holds."""
    folder, offline = folder_config_of(repository), asked.local_files_only
    is_ready = repository.graph or folder.export
    if asked.adapter:
        if is_ready:
            raise ConfigError(
                f"{repository.source} is ONNX already, so no adapter can be merged. Load its source model."
            )
        named = AdapterSource(source=asked.adapter) if isinstance(asked.adapter, str) else asked.adapter
        with blaming("adapter", kinds=(ConfigError, HubError)):
            adapter = open_repository(named.source, revision=named.revision, local_files_only=offline)
        return Adapted(repository, adapter)
    if (
        is_ready
        or ADAPTER_CONFIG not in repository.files
        or _reads_its_own_files(asked.type or folder.model.get("type"))
    ):
        return repository
    if asked.adapter is False:
        return Adapted(repository, None)
    return Adapted(open_base(repository, local_files_only=offline), repository)


def _reads_its_own_files(kind: Any) -> bool:
    """Whether this `type` is a plugin's class with none of the backends, which is handed the folder as it is."""
    classes = [kind] if isinstance(kind, type) else [group.get(str(kind)) for group in MODELS.modules.values()]
    return any(cls and getattr(cls, "backend_kind", None) is None for cls in classes)


def folder_config_of(repository: Repository) -> FolderConfig:
    """An ONNX file that was named by itself is not described by the folder that it happens to lie in."""
    return FolderConfig() if repository.graph else FolderConfig.read(repository.folder)


def find_graph(repository: Repository) -> str:
    """Fetch the ONNX file to run."""
    repository.fetch([name := name_graph(repository)])
    return name


def name_graph(repository: Repository) -> str:
    """The ONNX file to run: the one that is named, else the only one, else the one in the usual place."""
    graphs = _graphs(repository)
    named = repository.graph or read_settings(repository.folder / CONFIG_NAME, optional=True).get("model_path")
    if named is not None:
        name = posixpath.normpath(str(named))
        repository.notice([name])
        if name not in repository.files:
            raise repository.listing_error or ModelError(
                f"{repository.source}: there is no file {named!r} within it. {suggest(name, graphs)}"
            )
    elif usual := graphs if len(graphs) == 1 else [name for name in _USUAL_GRAPHS if name in graphs]:
        name = usual[0]
    elif graphs:
        hub = "hf://" if repository.revision and "://" not in repository.source else ""
        raise ModelError(
            f"{repository.source} holds {len(graphs)} ONNX files: {', '.join(graphs[:8])}. Name one as the model, "
            f"such as {hub}{repository.source}/{graphs[0]}, or as model_path in {CONFIG_NAME}."
        )
    else:
        raise repository.listing_error or ModelError(
            f"{repository.source} holds no .onnx file. `modelyard export` makes them from weights."
        )
    return name


def _graphs(repository: Repository) -> list[str]:
    if saved := folder_config_of(repository).modelyard:
        repository.notice(saved.files)
    return sorted(filter(is_onnx, repository.files))


def megatron_section(repository: Repository) -> dict[str, Any]:
    section = read_settings(repository.folder / FILE_NAME, optional=True).get("megatron") or {}
    if not isinstance(section, dict):
        raise ModelError(f"{repository.folder / FILE_NAME}: 'megatron' must be a mapping.")
    return section


def folder_world_size(repository: Repository) -> int | None:
    """What a folder's `configuration.json` asks for, where ModelScope looks for it."""
    path = repository.folder / FILE_NAME
    model = read_settings(path, optional=True).get("model") or {}
    size = megatron_section(repository).get("world_size") or model.get("world_size")
    return check(LoadOptions, {"world_size": size}, origin=str(path), error=ModelError).world_size
