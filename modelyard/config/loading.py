"""The keys that say how a model is loaded, and which of them are paths."""

import builtins
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from modelyard.config.records import Record, check
from modelyard.errors import ConfigError

Precision = Literal["fp32", "fp16", "int8", "int4"]


class AdapterSource(Record):
    source: str = Field(min_length=1)
    revision: str | None = None


class SourceOptions(Record):
    """Which model, and where its files come from."""

    source: str | None = None
    type: str | builtins.type | None = None
    revision: str | None = None
    local_files_only: bool = False
    adapter: str | AdapterSource | Literal[False] | None = None

    @field_validator("adapter", mode="before")
    @classmethod
    def _names_an_adapter(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return AdapterSource.model_validate(value)
        if not (value is None or value is False or (isinstance(value, str) and value)):
            raise ValueError("should be one hub id or folder, a section with 'source' and 'revision', or false")
        return value


class LoadOptions(Record):
    """How a model that runs on ONNX Runtime is loaded. None leaves the choice to modelyard."""

    neighbours: ClassVar[tuple[str, ...]] = tuple(SourceOptions.model_fields)

    precision: Precision | None = None
    backend: Literal["onnx", "torch"] | None = None
    kernels: Literal["auto", "native", "portable"] = "auto"
    threads: int | None = Field(None, ge=1, le=1024)
    providers: list[str | tuple[str, dict[str, Any]]] | None = Field(None, min_length=1)
    session_options: dict[str, Any] = {}
    tuning_results: str | None = None
    draft_model: str | dict[str, Any] | None = None
    attention_cache_mb: float | None = Field(None, gt=0, le=1e9)
    prefix_cache_mb: int | None = Field(None, ge=0)
    world_size: int | None = Field(None, ge=1, le=64)

    @field_validator("kernels", mode="before")
    @classmethod
    def _none_is_auto(cls, value: Any) -> Any:
        return "auto" if value is None else value

    @field_validator("draft_model", mode="before")
    @classmethod
    def _names_a_model(cls, value: Any) -> Any:
        is_section = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
        if not (value is None or is_section or (isinstance(value, str) and value)):
            raise ValueError("should be a name, a folder, or a section such as {'precision': 'int8'}")
        return value


class _DraftOptions(LoadOptions, SourceOptions):
    neighbours: ClassVar[tuple[str, ...]] = ()

    source: str | None = Field(None, min_length=1)
    device: str | None = None
    backend: Literal["onnx"] | None = None


def draft_section(asked: str | Mapping[str, Any], origin: str, prefix: str = "") -> dict[str, Any]:
    """A `draft_model` as a checked section. It has a `source` only if it is another model."""
    given = {"source": asked} if isinstance(asked, str) else asked
    section = {key: value for key, value in given.items() if value is not None}
    prefix += "draft_model."
    check(_DraftOptions, section, origin=origin, prefix=prefix)
    refused = {
        "draft_model": "a draft model cannot have one of its own",
        "prefix_cache_mb": "a draft model keeps only its last sequence",
    }
    if "source" not in section:
        section.pop("local_files_only", None)  # the files are here already
        refused |= dict.fromkeys(
            ("type", "revision", "adapter"), "without a 'source', the draft is the same checkpoint"
        )
    for key in section:
        if key in refused:
            raise ConfigError(f"{origin}: drop '{prefix}{key}': {refused[key]}.")
    return section


LOAD_KEYS = frozenset({*LoadOptions.model_fields, "revision", "local_files_only", "adapter"})

# These describe one machine, and some can write files, load libraries or fetch other models. So they are never saved
# in a model's folder, and never taken from one.
MACHINE_KEYS = (LOAD_KEYS - {"precision", "backend"}) | {"source", "device"}


def model_name(section: Mapping[str, Any]) -> str | None:
    """What to call the model in a pipeline's config. A fine-tune goes by its adapter's name, not its base's."""
    adapter = section.get("adapter")
    return (adapter["source"] if isinstance(adapter, Mapping) else adapter) or section.get("source")


def anchored_model(section: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The section, with its relative paths starting at `folder`."""
    anchored = dict(section)
    for key, value in section.items():
        if key in ("draft_model", "adapter") and isinstance(value, Mapping):
            anchored[key] = anchored_model(value, folder)
        elif isinstance(value, str | os.PathLike) and _is_path(key, value, folder):
            anchored[key] = anchored_path(value, folder)
    return anchored


def anchored_path(path: str | os.PathLike[str], folder: Path) -> str:
    return str((folder / os.path.expanduser(path)).absolute())


def _is_path(key: str, value: str | os.PathLike[str], folder: Path) -> bool:
    """What could be a hub id is one, unless such a folder exists. One in the working directory must not be opened."""
    if key not in ("source", "draft_model", "adapter"):
        return key == "tuning_results"
    if not isinstance(value, str):
        return True
    if not value or "://" in value:
        return False
    exists = any(map(os.path.exists, (str(folder / value), value)))
    return exists or value.startswith(".") or value.count("/") > 1 or value.lower().endswith(".onnx")
