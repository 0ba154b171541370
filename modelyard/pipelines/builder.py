"""From a task, a model's name and configs, to a pipeline."""

import os
from collections.abc import Mapping
from typing import Any

from modelyard.config import LOAD_KEYS, FolderConfig, UserConfig, field_names, preprocessor_steps, read_config
from modelyard.config.folder import FILE_NAME
from modelyard.errors import ConfigError, RegistryError, suggest
from modelyard.models import Model
from modelyard.models.lookup import ModelPlan, Source, model_class, open_source, task_of
from modelyard.pipelines import calls, saving
from modelyard.pipelines.base import Pipeline
from modelyard.preprocessors.base import build_preprocessor, steps_from_folder
from modelyard.registry import PIPELINES, build_from_cfg
from modelyard.registry.arguments import from_folder, named_parameters, offered
from modelyard.runtime.devices import choose_device, parse_device
from modelyard.tasks import canonical, spec_of

Config = str | os.PathLike[str] | Mapping[str, Any]


def build_pipeline(
    task: str | None = None,
    model: str | os.PathLike[str] | Model | None = None,
    *,
    config: Config | None = None,
    preprocessor: Any = None,
    device: str | None = None,
    **keywords: Any,
) -> Pipeline:
    """Make a pipeline for a task.

    Args:
        task: Such as "text-generation". It may come from `config`, or from the model's folder.
        model: A Hugging Face id, "modelscope://owner/name", a folder, or a `Model`. Unset, the task's default.
        config: A JSON, YAML or TOML file, or a mapping. Arguments win over it.
        preprocessor: A registered name, a mapping with a `type`, a callable, or a list of those to chain.
        device: "auto", "cpu", "cuda" or "cuda:N". Only "auto" falls back to the CPU.
        **keywords: `precision`, `revision`, `local_files_only`, `threads`, `providers` and `session_options` say how
            the model is loaded. The rest become the defaults of later calls.
    """
    user, origin = read_config(config)
    device = user.device if device is None else device
    if parse_device(device):
        choose_device(device)  # a missing GPU is found before anything is downloaded
    task = _known_task(task or user.task, origin if task is None else "build_pipeline")
    loading = {key: keywords.pop(key) for key in LOAD_KEYS & keywords.keys()}
    section = _model_section(user, model, loading, task)

    given = section.get("source")
    source = open_source(section, origin, "model.") if isinstance(given, str | os.PathLike) else None
    folder = source.folder_config if source else FolderConfig.read(given.repository.folder) if given else FolderConfig()
    task = task or _folder_task(source or given, folder)
    if canonical(folder.task) not in (None, task):
        folder = FolderConfig()  # its pipeline and preprocessor were chosen for another task

    kind, cls = _pipeline_class(task, keywords.pop("type", None) or user.pipeline.get("type"), folder, origin)
    options = _pipeline_options(cls, folder, _untyped(user.pipeline), keywords, origin)
    steps = preprocessor_steps(preprocessor) or user.preprocessor or _folder_steps(folder, task)
    repository = source.repository if source else given.repository if given else None
    built_steps = build_preprocessor(steps, task, repository)
    loaded, described = (
        _load_model(source, cls, task, device, origin) if source else (given, getattr(given, "config", None))
    )

    parts = offered(cls, model=loaded, preprocessor=built_steps, device=device)
    pipe: Pipeline = build_from_cfg({**options, "type": cls}, PIPELINES, default_args=parts)
    if not hasattr(pipe, "_config"):
        Pipeline.__init__(pipe, **parts)  # its own constructor did not
    pipe.task, pipe._repository, pipe._owns_model = task, repository, source is not None
    pipe._config = saving.describe(task, kind, described, steps, device, options)
    pipe._config |= user.model_dump(include={"name", "imports"}, exclude_defaults=True)
    return pipe


def pipeline(
    task: str | None = None,
    model: str | os.PathLike[str] | Model | None = None,
    preprocessor: Any = None,
    config_file: Config | None = None,
    pipeline_name: str | None = None,
    framework: str | None = None,
    device: str | None = None,
    model_revision: str | None = None,
    **keywords: Any,
) -> Pipeline:
    """`build_pipeline`, with ModelScope's keywords."""
    if framework not in (None, "onnx"):
        raise ConfigError(f"framework={framework!r} cannot be honoured: pipelines here run on ONNX Runtime. Drop it.")
    renamed = {"config": config_file, "type": pipeline_name, "revision": model_revision}
    keywords |= {key: value for key, value in renamed.items() if value is not None}
    return build_pipeline(task, model, preprocessor=preprocessor, device=device, **keywords)


def _known_task(task: str | None, origin: str) -> str | None:
    if task is not None and (not isinstance(task, str) or canonical(task) not in PIPELINES.modules):
        raise RegistryError(f"{origin}: unknown task {task!r}. {suggest(task, PIPELINES.modules)}")
    return canonical(task)


def _folder_task(source: Source | Model | None, folder: FolderConfig) -> str:
    try:
        task = _known_task(folder.task, FILE_NAME) or (task_of(source) if isinstance(source, Source) else None)
    except RegistryError as error:
        raise RegistryError(f"{error}{folder.remote_code_note}") from None
    if task is None:
        raise ConfigError(f"No task was given, and no model folder names one. {suggest('', PIPELINES.modules)}")
    return task


def _model_section(user: UserConfig, model: Any, loading: Mapping[str, Any], task: str | None) -> dict[str, Any]:
    section = {**user.model, **{key: value for key, value in loading.items() if value is not None}}
    if model is not None:
        if model != user.model.get("source") and "revision" not in loading:
            section.pop("revision", None)  # it pinned the config's own model
        section["source"] = model
    elif default := spec_of(task).default_model:
        section.setdefault("source", default)

    source = section.get("source")
    if not isinstance(source, str | os.PathLike | Model | None):
        raise ConfigError(f"A model is a hub id, a folder or a Model, not {type(source).__name__}.")
    if not isinstance(source, str | os.PathLike) and (unused := sorted(section.keys() - {"source"})):
        state = "there is no model" if source is None else "this one is loaded already"
        raise ConfigError(f"{unused[0]!r} says how a model is loaded, but {state}.")
    return section


def _pipeline_class(task: str, chosen: Any, folder: FolderConfig, origin: str) -> tuple[Any, Any]:
    """The name that a config would give, and the class."""
    classes = PIPELINES.modules[task]
    kind = chosen or folder.pipeline.get("type")
    if kind is None:
        if task not in classes and len(set(classes.values())) > 1:
            raise ConfigError(f"{task} has several pipelines, so pipeline.type must name one: {', '.join(classes)}.")
        kind = task if task in classes else next(iter(classes))
    try:
        return kind, kind if isinstance(kind, type) else PIPELINES.require(str(kind), task)
    except RegistryError as error:
        where, note = (origin, "") if chosen else (FILE_NAME, folder.remote_code_note)
        raise RegistryError(f"{where}: pipeline.type {error}{note}") from None


def _pipeline_options(
    cls: Any, folder: FolderConfig, configured: Mapping[str, Any], keywords: Mapping[str, Any], origin: str
) -> dict[str, Any]:
    """The constructor's keywords. Each level is checked as it is added, so that an error names where it was made."""
    free_form = cls._overrides("_sanitize_parameters")
    saved = _untyped(folder.pipeline)
    if not free_form:
        saved = from_folder(cls, saved, [*field_names(cls.Options), *calls.Handling.model_fields])
    own = named_parameters(cls) - named_parameters(Pipeline)
    merged: dict[str, Any] = {}
    levels = [(saved, FILE_NAME, "pipeline."), (configured, origin, "pipeline."), (keywords, "build_pipeline", "")]
    for options, where, prefix in levels:
        merged = calls.overlay(cls.Options, merged, options)
        _, later = calls.take_handling({k: v for k, v in merged.items() if k not in own}, where, prefix)
        if options and not free_form:
            calls.check_options(cls.Options, later, where, prefix, partial=True)
    return merged


def _folder_steps(folder: FolderConfig, task: str) -> list[dict[str, Any]]:
    try:
        return steps_from_folder(folder.preprocessor, task)
    except RegistryError as error:
        raise RegistryError(f"{FILE_NAME}: {error}{folder.remote_code_note}") from None


def _load_model(source: Source, cls: Any, task: str, device: str | None, origin: str) -> tuple[Any, dict[str, Any]]:
    """The model, and the config section that loads it again."""
    repository = source.repository
    if not cls.runs_registered_models(task) and not source.asked.type:
        if source.options:
            raise ConfigError(
                f"{origin}: no model class is registered for {task} to take {next(iter(source.options))!r}."
            )
        repository.fetch(repository.files)
        return str(repository.folder), {"source": repository.source, "revision": repository.revision}
    model_cls = model_class(source, cls.model_task or task)
    if issubclass(model_cls, Model):
        model_cls.check_options(source.options, origin, "model.")
    model = ModelPlan(source, model_cls).load(device)
    return model, model.config


def _untyped(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key != "type"}
