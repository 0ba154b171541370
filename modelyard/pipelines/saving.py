"""A pipeline as a config, and as a folder."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.config import MACHINE_KEYS, FolderConfig
from modelyard.config.folder import FILE_NAME, FORMAT_VERSION
from modelyard.errors import ConfigError, ModelError, StorageError
from modelyard.files import read_settings, staged_folder, write_json
from modelyard.hub import LocalFolder, Repository
from modelyard.models import Model
from modelyard.preprocessors import Preprocessor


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
    folder: str | os.PathLike[str],
    config: Mapping[str, Any],
    model: Any,
    repository: Repository | None,
    steps: Sequence[Any],
) -> None:
    if repository and FolderConfig.read(repository.folder).export:
        raise ModelError(f"{repository.source} is an export, which has no source weights to save. Use export.")
    with _writing(folder, config, steps) as (staging, _):
        if repository:
            _copy(repository, model.files(repository) if isinstance(model, Model) else repository.files, staging)


def export(
    folder: str | os.PathLike[str],
    config: Mapping[str, Any],
    model: Any,
    steps: Sequence[Any],
    options: Mapping[str, Any],
) -> None:
    if not isinstance(model, Model):
        raise ModelError("This pipeline has no model, so there is no graph to export. Use save_pretrained.")
    with _writing(folder, config, steps) as (staging, saved):
        saved["export"] = model.export(staging, **options)


@contextlib.contextmanager
def _writing(
    folder: str | os.PathLike[str], config: Mapping[str, Any], steps: Sequence[Any]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a folder for the model's files, and the `modelyard` section. The preprocessors' files are added after."""
    target = Path(folder).expanduser().resolve()
    _check_replaceable(target)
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
                own = LocalFolder(source)
                _copy(own, step.files(own), staging)
        saved["files"] = sorted({*LocalFolder(staging).files, FILE_NAME})
        write_json(staging / FILE_NAME, {"framework": "onnx", **stored, "modelyard": saved})


def _check_replaceable(target: Path) -> None:
    """Only an empty folder, or one that holds nothing but an earlier save, is written over."""
    if not target.exists():
        return
    if not target.is_dir() or Path.cwd().is_relative_to(target):
        raise StorageError(f"Cannot write to {target}: it is a file, or the working directory. Name a new folder.")
    earlier = read_settings(target / FILE_NAME, optional=True).get("modelyard") or {}
    ours = set(earlier.get("files", ()))
    for path in target.rglob("*"):
        if not path.is_dir() and path.relative_to(target).as_posix() not in ours:
            raise StorageError(
                f"{target} holds {path.name}, which modelyard did not write. Name a new or empty folder."
            )


def _copy(repository: Repository, names: Iterable[str], staging: Path) -> None:
    for name in repository.files.intersection(names):
        if not (staging / name).exists():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(repository.folder / name, staging / name)
