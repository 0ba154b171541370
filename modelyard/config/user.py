"""A user's config: a file, or a mapping of the same shape."""

import importlib
import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from modelyard.config.formats import parse_file
from modelyard.config.loading import anchored_model, anchored_path
from modelyard.config.records import Record, check
from modelyard.errors import ConfigError, blaming


class Megatron(Record):
    """ModelScope's way to ask for ranks."""

    world_size: int | None = Field(None, ge=1, le=64)
    tensor_model_parallel_size: int | None = Field(None, ge=1, le=64)
    checkpoint_tensor_model_parallel_size: PositiveInt | None = None  # the model's folder has the last word on this

    @model_validator(mode="after")
    def _tensor_parallel_only(self) -> Self:
        if self.tensor_model_parallel_size not in (None, self.ranks):
            raise ValueError("ranks only split tensors, so tensor_model_parallel_size must equal world_size")
        return self

    @property
    def ranks(self) -> int | None:
        return self.world_size or self.tensor_model_parallel_size


def preprocessor_steps(section: Any) -> list[Any]:
    """A `preprocessor` section as a list. Of ModelScope's `{train, val}`, `val` is the one that serves inference."""
    if isinstance(section, Mapping) and section.keys() <= {"train", "val"}:
        section = section.get("val")
    steps = [] if section is None else section if isinstance(section, list | tuple) else [section]
    return [{"type": step} if isinstance(step, str) else step for step in steps]


class UserConfig(Record):
    task: str | None = None
    name: str | None = None
    device: str | None = None
    imports: list[str] = []
    model: dict[str, Any] = {}
    pipeline: dict[str, Any] = {}
    preprocessor: Annotated[list[Any], BeforeValidator(preprocessor_steps)] = []  # mappings with a `type`, or callables
    framework: str | None = None  # ModelScope's configs have it; every graph here runs on ONNX Runtime
    megatron: dict[str, Any] = {}

    @field_validator("model", mode="before")
    @classmethod
    def _model_by_name(cls, value: Any) -> Any:
        section = {"source": value} if isinstance(value, str | os.PathLike) else value or {}
        if isinstance(section, Mapping) and isinstance(section.get("source"), os.PathLike):
            return {**section, "source": str(Path(section["source"]).expanduser().absolute())}
        return section

    @field_validator("pipeline", mode="before")
    @classmethod
    def _pipeline_by_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value or {}


def read_config(config: str | os.PathLike[str] | Mapping[str, Any] | None) -> tuple[UserConfig, str]:
    """Check a config and import the modules that it lists. Also returns what to call it in messages."""
    if config is None or isinstance(config, Mapping):
        origin, folder = "build_pipeline" if config is None else "config", Path()
        checked = check(UserConfig, config or {}, origin=origin)
    elif isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        origin, folder = str(path), path.absolute().parent
        checked = _anchored(check(UserConfig, parse_file(path), origin=origin), folder)
    else:
        raise ConfigError(f"config is a path or a mapping, not {type(config).__name__}.")
    with blaming(f"{origin}: 'imports'"):
        imports = [_import_listed(entry, folder.absolute()) for entry in checked.imports]
    return checked.model_copy(update={"imports": imports, "model": _with_ranks(checked, origin)}), origin


def _with_ranks(config: UserConfig, origin: str) -> dict[str, Any]:
    """The `model` section, with the world size that the `megatron` section asks for."""
    ranks = check(Megatron, config.megatron, origin=origin, prefix="megatron.").ranks
    if ranks is None:
        return config.model
    if (own := config.model.get("world_size")) not in (None, ranks):
        raise ConfigError(f"{origin}: 'model.world_size' is {own!r}, but 'megatron' asks for {ranks}. Keep one.")
    return {**config.model, "world_size": ranks}


def _anchored(config: UserConfig, folder: Path) -> UserConfig:
    """Relative paths start at the file."""
    steps = [
        {**step, "model_dir": anchored_path(step["model_dir"], folder)}
        if isinstance(step, Mapping) and isinstance(step.get("model_dir"), str)
        else step
        for step in config.preprocessor
    ]
    return config.model_copy(update={"model": anchored_model(config.model, folder), "preprocessor": steps})


def _import_listed(entry: str, folder: Path) -> str:
    """Import a module's name or a file's path, looking in `folder` first.

    Returns the entry that imports it again from any working directory.
    """
    path = folder / Path(entry).expanduser()
    name, home = path.name.removesuffix(".py"), str(path.parent)
    top = name.partition(".")[0]
    importlib.invalidate_caches()
    sys.path.insert(0, home)
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot import {entry!r}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(home)

    beside = PathFinder.find_spec(top, [home])
    if beside is None:
        return entry
    imported = getattr(sys.modules[top], "__file__", None)
    if beside.origin and os.path.realpath(beside.origin) != os.path.realpath(imported or ""):
        raise ConfigError(f"cannot import {beside.origin}: {imported or 'a built-in module'} has its name. Rename it.")
    return str(path)
