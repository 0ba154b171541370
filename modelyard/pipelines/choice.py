"""Which pipeline class to build, and with which keywords, given the folder's config, the user's and the arguments."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from modelyard.config import FolderConfig, field_names
from modelyard.config.folder import FILE_NAME
from modelyard.errors import ConfigError, RegistryError, blaming, suggest
from modelyard.pipelines import calls
from modelyard.pipelines.base import Pipeline
from modelyard.registry import PIPELINES
from modelyard.registry.arguments import from_folder, named_parameters
from modelyard.registry.tasks import DECLARED, task_named


class Level(NamedTuple):
    """One level of precedence: a `pipeline` section, and what to call it in messages."""

    section: Mapping[str, Any]
    origin: str
    prefix: str = "pipeline."


class Choice(NamedTuple):
    cls: type[Pipeline]
    kind: str | type  # what a config calls the class
    arguments: dict[str, Any]  # for its constructor alone
    defaults: dict[str, Any]  # for its later calls


def known_task(task: object) -> str:
    name = task_named(task).name if isinstance(task, str) else None
    if name is None or name not in PIPELINES.modules:
        words = str(task).lower().replace("_", "-")
        meant = {repr(each.name): None for each in DECLARED.values() if any(word in words for word in each.keywords)}
        hint = f"Did you mean {' or '.join(meant)}?" if meant else suggest(task, [*PIPELINES.modules, *DECLARED])
        raise RegistryError(f"unknown task {task!r}. {hint}")
    return name


def choose_pipeline(task: str | None, folder: FolderConfig, *levels: Level) -> Choice:
    """`levels` are the user's, from the lowest precedence to the highest. The folder's own lies below them."""
    if named := next((level for level in reversed(levels) if level.section.get("type")), None):
        with blaming(f"{named.origin}: '{named.prefix}type'"):
            kind, cls = _pipeline_class(task, named.section["type"])
    elif "type" in folder.pipeline:
        with blaming(f"{FILE_NAME}: 'pipeline.type'", folder.remote_code_note):
            kind, cls = _pipeline_class(task, folder.pipeline["type"])
    else:
        kind, cls = _pipeline_class(task, None)

    declared = {*field_names(cls.Options), *calls.Handling.model_fields}
    free_form = cls._overrides("_sanitize_parameters")
    parts = named_parameters(Pipeline)
    saved = {key: value for key, value in folder.pipeline.items() if key not in parts}
    saved = from_folder(cls, saved, saved if free_form else declared)
    own = (named_parameters(cls) - parts) | (set() if free_form else saved.keys() - declared)

    merged = _merged(cls, own, [Level(saved, FILE_NAME), *levels], checked=not free_form)
    defaults = {key: value for key, value in merged.items() if key in declared and key not in own}
    return Choice(cls, kind, {key: value for key, value in merged.items() if key not in defaults}, defaults)


def _pipeline_class(task: str | None, kind: Any) -> tuple[str | type, Any]:
    if isinstance(kind, type) and issubclass(kind, Pipeline):
        return kind, kind
    if task is None:
        raise ConfigError(f"No task was given, and no model folder names one. {suggest('', PIPELINES.modules)}")
    if kind is None:
        classes = PIPELINES.modules[task]
        if task not in classes and len(set(classes.values())) > 1:
            raise ConfigError(f"{task} has several pipelines, so pipeline.type must name one: {', '.join(classes)}.")
        kind = task if task in classes else next(iter(classes))
    cls = PIPELINES.require(str(kind), task)
    if not (isinstance(cls, type) and issubclass(cls, Pipeline)):
        raise RegistryError(f"{kind!r} is registered as {cls!r}, which does not extend modelyard.Pipeline.")
    return kind, cls


def _merged(cls: type[Pipeline], own: Collection[str], levels: list[Level], *, checked: bool) -> dict[str, Any]:
    """Each level is checked as it is added, so that an error names where it was made."""
    merged: dict[str, Any] = {}
    for section, origin, prefix in levels:
        merged = calls.overlay(cls.Options, merged, {key: value for key, value in section.items() if key != "type"})
        _, options = calls.take_handling({k: v for k, v in merged.items() if k not in own}, origin, prefix)
        if options and checked:
            calls.check_options(cls.Options, options, own, origin=origin, prefix=prefix, partial=True)
    return merged
