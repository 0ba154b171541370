"""The keys that say how a model is loaded."""

import builtins
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from modelyard.config.records import Record
from modelyard.errors import ConfigError

Precision = Literal["fp32", "fp16", "int8", "int4"]


class SourceOptions(Record):
    """Which model, and where its files come from."""

    source: str | None = None
    type: str | builtins.type | None = None
    revision: str | None = None
    local_files_only: bool = False


class LoadOptions(Record):
    """How a model that runs on ONNX Runtime is loaded. None leaves the choice to modelyard."""

    neighbours: ClassVar[tuple[str, ...]] = tuple(SourceOptions.model_fields)

    precision: Precision | None = None
    backend: Literal["onnx"] | None = None
    threads: int | None = Field(None, ge=1, le=1024)
    providers: list[str | tuple[str, dict[str, Any]]] | None = Field(None, min_length=1)
    session_options: dict[str, Any] = {}


_UNBUILT = ("tuning_results", "draft_model", "world_size")

LOAD_KEYS = frozenset({*LoadOptions.model_fields, *_UNBUILT, "revision", "local_files_only"})

# These describe one machine, and some can write files or load libraries. So they are never saved in a model's folder,
# and never taken from one.
MACHINE_KEYS = frozenset({*SourceOptions.model_fields, "device", "threads", "providers", "session_options"}) - {"type"}


def refuse_unbuilt(section: Mapping[str, Any]) -> None:
    """These names are reserved, so that they can never pass for a model's or a pipeline's own options."""
    asked = [key for key in _UNBUILT if section.get(key) is not None]
    if section.get("backend") == "torch":
        asked.append("backend='torch'")
    if asked:
        raise ConfigError(f"This version of modelyard does not support {asked[0]} yet. Leave it out.")
