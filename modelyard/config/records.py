"""Typed records, and the one place where a mapping that does not fit one becomes a message."""

import dataclasses
import functools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from modelyard.errors import ConfigError, ModelyardError, suggest

_Record = TypeVar("_Record")
_adapter: Any = functools.cache(TypeAdapter)


class Record(BaseModel):
    """A frozen record that refuses keys it does not declare."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )

    neighbours: ClassVar[tuple[str, ...]] = ()
    """Keys that are written beside this record's own, and so may be what a misspelt key meant."""


class Options(Record):
    """The base of a pipeline's options: declare each as a typed field with a default."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    @classmethod
    def overlay(cls, lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
        """Merge two levels of precedence. Override it where one option supersedes another."""
        return {**lower, **upper}


def field_names(record: type[Any]) -> list[str]:
    if issubclass(record, BaseModel):
        return list(record.model_fields)
    if not dataclasses.is_dataclass(record):
        raise ConfigError(f"{record.__qualname__} must extend modelyard.pipelines.Options, or be a dataclass.")
    return [field.name for field in dataclasses.fields(record)]


def check(
    record: type[_Record],
    values: Mapping[str, Any],
    *,
    origin: str,
    prefix: str = "",
    error: type[ModelyardError] = ConfigError,
    partial: bool = False,
    noun: str = "key",
    also: Iterable[str] = (),
) -> _Record:
    """Make a record (or a dataclass) from `values`, or raise one error that lists every problem with its key's path.

    `origin` says where the values came from, and `prefix` is their path there. With `partial`, more values may
    come later: only what is wrong with a given value counts, and no record is promised. `also` are further names
    to suggest for a misspelt one.
    """
    names = field_names(record)
    takes_any = getattr(record, "model_config", {}).get("extra") in ("ignore", "allow")
    unknown = [] if takes_any else [key for key in values if key not in names]
    valid = [*names, *also, *getattr(record, "neighbours", ())]
    problems = [f"unknown {noun} '{prefix}{key}'. {suggest(key, valid)}" for key in unknown]
    made: Any = None
    try:
        made = _adapter(record).validate_python({k: v for k, v in values.items() if k not in unknown})
    except ValidationError as invalid:
        counted = [each for each in invalid.errors() if not partial or (each["loc"] and each["type"] != "missing")]
        problems += [describe_problem(problem, prefix) for problem in counted]
    if problems:
        raise error(f"{origin}: " + "\n  ".join(problems if len(problems) == 1 else ["", *problems]))
    return cast(_Record, made)


def describe_problem(problem: Mapping[str, Any], prefix: str) -> str:
    path = prefix + ".".join(map(str, problem["loc"]))
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should", 1)
    if problem["type"] == "missing":
        return f"'{path}' is missing."
    if not problem["loc"]:
        return f"{reason}."
    return f"'{path}' is {reprlib.repr(problem['input'])}: {reason}."
