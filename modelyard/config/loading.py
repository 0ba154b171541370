"""The keys that say how a model is loaded."""

import builtins
from typing import Any, ClassVar, Literal

from pydantic import Field

from modelyard.config.records import Record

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
    backend: Literal["onnx", "torch"] | None = None
    threads: int | None = Field(None, ge=1, le=1024)
    providers: list[str | tuple[str, dict[str, Any]]] | None = Field(None, min_length=1)
    session_options: dict[str, Any] = {}
    tuning_results: str | None = None
    draft_model: str | dict[str, Any] | None = None
    prefix_cache_mb: int | None = Field(None, ge=0)
    world_size: int | None = Field(None, ge=1, le=64)


LOAD_KEYS = frozenset({*LoadOptions.model_fields, "revision", "local_files_only"})

# These describe one machine, and some can write files, load libraries or fetch other models. So they are never saved
# in a model's folder, and never taken from one.
MACHINE_KEYS = (LOAD_KEYS - {"precision", "backend"}) | {"source", "device"}
