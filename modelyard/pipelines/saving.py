"""A pipeline as a config, and as a folder."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.config import MACHINE_KEYS, FolderConfig
from modelyard.config.folder import FILE_NAME, FORMAT_VERSION, Saved
from modelyard.errors import ConfigError, ModelError, StorageError, os_errors_as
from modelyard.files import staged_folder, write_json
from modelyard.hub import LocalFolder, Repository
from modelyard.models import Model
from modelyard.models.source import folder_config_of
from modelyard.preprocessors import Preprocessor

Folder = str | os.PathLike[str]


def describe(
    task: str | None, kind: Any, model: Any, steps: Sequence[Any], device: str | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The config of a pipeline that was made from these parts."""
    config: dict[str, Any] = {"task": task, "device": device or "auto", "pipeline": {"type": kind, **options}}
    if model is not None:
        section = model if isinstance(model, Mapping) else {"source": model}
        config["model"] = {key: value for key, value in section.items() if value is not None}
    if steps:
        config["preprocessor"] = steps[0] if len(steps) == 1 else list(steps)
    return config


def plain(value: Any) -> Any:
    """A copy in dicts and lists."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def save(
    folder: Folder, config: Mapping[str, Any], model: Any, repository: Repository | None, steps: Sequence[Any]
) -> None:
    if repository and folder_config_of(repository).export:
        raise ModelError(f"{repository.source} is an export, which has no source weights to save. Use export.")
    with _writing(folder, config, steps) as (staging, _):
        if repository:
            _present(repository).copy(
                model.files(repository) if isinstance(model, Model) else repository.files, staging
            )


def export(
    folder: Folder, config: Mapping[str, Any], model: Any, steps: Sequence[Any], options: Mapping[str, Any]
) -> None:
    if not isinstance(model, Model):
        raise ModelError("This pipeline has no model, so there is no graph to export. Use save_pretrained.")
    _present(model.repository)
    with _writing(folder, config, steps, exporting=True) as (staging, saved):
        saved["export"] = model.export(staging, **options)


@contextlib.contextmanager
def _writing(
    folder: Folder, config: Mapping[str, Any], steps: Sequence[Any], *, exporting: bool = False
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a folder for the model's files, and the `modelyard` section. The preprocessors' files are added after."""
    target = Path(folder).expanduser().resolve()
    earlier = _earlier_save(target)
    if exporting and earlier and not earlier.export:
        raise StorageError(f"{target} holds saved weights, which an export cannot give back. Name a new folder.")
    stored = {key: config[key] for key in ("task", "model", "pipeline", "preprocessor") if key in config}
    stored["model"] = {key: value for key, value in stored.get("model", {}).items() if key not in MACHINE_KEYS}
    try:
        stored = json.loads(json.dumps(plain(stored)))
    except TypeError as error:
        raise ConfigError(f"Cannot save this pipeline: {error}. Register its parts, and give them by name.") from None

    saved: dict[str, Any] = {"format_version": FORMAT_VERSION}
    with staged_folder(target) as staging:
        yield staging, saved
        for step in steps:
            if isinstance(step, Preprocessor) and (source := getattr(step, "model_dir", None)):
                own = _present(LocalFolder(source))
                own.copy(step.files(own), staging)
        saved["files"] = sorted({*_contents(staging), FILE_NAME})
        write_json(staging / FILE_NAME, {"framework": "onnx", **stored, "modelyard": saved})


def _earlier_save(target: Path) -> Saved | None:
    """Only an empty folder, or one that holds nothing but an earlier save, is written over."""
    with os_errors_as(StorageError, f"Cannot write {target}"):
        if not target.exists():
            return None
        if not target.is_dir() or Path.cwd().is_relative_to(target):
            raise StorageError(f"Cannot write to {target}: it is a file, or the working directory. Name a new folder.")
    earlier = None
    with contextlib.suppress(ModelError):  # a file that cannot be read is someone else's
        earlier = FolderConfig.read(target).modelyard
    if foreign := sorted(_contents(target).difference(earlier.files if earlier else ())):
        raise StorageError(f"{target} holds {foreign[0]}, which modelyard did not write. Name a new or empty folder.")
    return earlier


def _contents(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def _present(repository: Repository) -> Repository:
    if not repository.folder.is_dir():
        raise ModelError(f"Cannot write this pipeline: its source, {repository.folder}, is gone.")
    return repository
