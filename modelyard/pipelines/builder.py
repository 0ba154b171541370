"""From a task, a model's name and configs, to a pipeline."""

import contextlib
import importlib
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from modelyard.config import LOAD_KEYS, FolderConfig, UserConfig, preprocessor_steps, read_config
from modelyard.config.folder import FILE_NAME
from modelyard.errors import ConfigError, RegistryError, blaming
from modelyard.hub import Repository
from modelyard.models import Model
from modelyard.models.base import load_model
from modelyard.models.choice import ONNX_TYPE, choose_model, choose_task, runs_onnx
from modelyard.models.source import Source, folder_config_of, open_source
from modelyard.pipelines import saving
from modelyard.pipelines.base import Origin, Pipeline
from modelyard.pipelines.choice import Choice, Level, choose_pipeline, known_task
from modelyard.preprocessors.base import build_preprocessor, steps_from_folder
from modelyard.registry import MODELS, PIPELINES
from modelyard.registry.arguments import named_parameters, offered
from modelyard.registry.registry import check_arguments
from modelyard.registry.tasks import task_named
from modelyard.runtime.devices import choose_device, parse_device

Config = str | os.PathLike[str] | Mapping[str, Any]

_ARGUMENTS = "build_pipeline"  # what messages call them


def build_pipeline(
    task: str | None = None,
    model: str | os.PathLike[str] | Model | None = None,
    *,
    config: Config | None = None,
    preprocessor: Any = None,
    device: str | int | None = None,
    **keywords: Any,
) -> Pipeline:
    """Make a pipeline for a task.

    Args:
        task: Such as "text-generation". It may come from `config`, or from the model's folder.
        model: A Hugging Face id, "modelscope://owner/name", a folder, an .onnx file, or a `Model`. Unset, the
            task's default.
        config: A JSON, YAML or TOML file, or a mapping. Arguments win over it.
        preprocessor: A registered name, a mapping with a `type`, a callable, or a list of those to chain.
        device: "auto", "cpu", "cuda" or "cuda:N"; or -1 for the CPU and N for a GPU. Only "auto" falls back.
        **keywords: `precision`, `backend`, `kernels`, `adapter`, `revision`, `local_files_only`, `threads`,
            `providers`, `session_options`, `tuning_results`, `draft_model`, `attention_cache_mb`, `prefix_cache_mb`
            and `world_size` say how the model is loaded. The rest become the defaults of later calls.
    """
    user, origin = read_config(config)
    with blaming(f"{origin}: 'device'" if device is None else _ARGUMENTS):
        device = user.device if device is None else device
        device = str(parse_device(device)) if isinstance(device, int) else device
        if parse_device(device):
            choose_device(device)  # a missing GPU is found before anything is downloaded
    asked = task
    with blaming(origin if task is None else _ARGUMENTS):
        task = user.task if task is None else task
        task = None if task is None else known_task(task)
    loading = {key: value for key in LOAD_KEYS & keywords.keys() if (value := keywords.pop(key)) is not None}

    found = _find_model(_model_section(user, model, loading, asked or user.task), origin)
    task = task or _task_of(found)
    folder = found.folder if found.folder.serves(task) else FolderConfig()
    if kind := _pipeline_for(found, task):
        folder = folder.model_copy(update={"pipeline": {"type": kind, **folder.pipeline}})
    implied = task_named(task).options_in
    folder = folder.model_copy(update={"pipeline": {**implied(folder.task), **folder.pipeline}})
    levels = Level(implied(user.task) | user.pipeline, origin), Level(implied(asked) | keywords, _ARGUMENTS, "")
    choice = choose_pipeline(task, folder, *levels)
    steps, built = _preprocessor(preprocessor, user, origin, folder, task, found.repository)

    if found.source:
        loaded, section = _load(found.source, choice.cls, task, device, loading, origin)
    elif found.model is not None:
        loaded, section, device = found.model, found.model.config, device or found.model.device
    else:
        loaded = section = None

    described = saving.describe(task, choice.kind, section, steps, device, choice.arguments | choice.defaults)
    described |= user.model_dump(include={"name", "imports"}, exclude_defaults=True)
    made_from = Origin(task, described, found.repository, found.model is None, built, choice.arguments, choice.defaults)
    return _construct(choice, made_from, loaded, device)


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
    renamed = {key: value for key, value in renamed.items() if value is not None}
    if twice := sorted(renamed.keys() & keywords.keys()):
        raise ConfigError(f"{twice[0]!r} is given twice: under that name, and under ModelScope's.")
    keywords |= renamed
    return build_pipeline(task, model, preprocessor=preprocessor, device=device, **keywords)


def rebuild(config: Mapping[str, Any], modules: Iterable[str]) -> Any:
    """Unpickle a pipeline. `modules` register its classes, and some may be reachable only through its `imports`."""
    read_config(config)
    for module in modules:
        importlib.import_module(module)
    return build_pipeline(config=config)


class _Found(NamedTuple):
    """What is known of the model before its weights are fetched."""

    folder: FolderConfig
    repository: Repository | None = None
    source: Source | None = None  # for one that is still to be loaded
    model: Model | None = None  # for one that was handed in


def _model_section(user: UserConfig, model: Any, loading: Mapping[str, Any], task: str | None) -> dict[str, Any]:
    section = dict(user.model)
    if model is not None:
        if model != section.get("source"):
            section.pop("revision", None)  # it pinned the config's own model
            if section.get("adapter") == section.get("source"):  # it lay beside that model
                section.pop("adapter", None)
        section["source"] = model
    elif section.get("source") is None:
        section["source"] = task_named(task).model_for(task)
    return {**section, **loading}


def _find_model(section: Mapping[str, Any], origin: str) -> _Found:
    given = section["source"]
    if isinstance(given, str | os.PathLike):
        source = open_source(section, origin, "model.")
        return _Found(source.folder_config, source.repository, source=source)
    if not isinstance(given, Model | None):
        raise ConfigError(f"A model is a hub id, a folder, an .onnx file or a Model, not {type(given).__name__}.")
    if unused := sorted(section.keys() - {"source"}):
        state = "no 'source' names one" if given is None else "this one is loaded already"
        raise ConfigError(f"{origin}: 'model.{unused[0]}' can only say how a model is loaded, but {state}.")
    if given is None:
        return _Found(FolderConfig())
    return _Found(folder_config_of(given.repository), given.repository, model=given)


def _task_of(found: _Found) -> str | None:
    if found.folder.task:
        with blaming(FILE_NAME, found.folder.remote_code_note):
            return known_task(found.folder.task)
    entry = MODELS.entry_of(type(found.model))
    task = choose_task(found.source) if found.source else entry.group if entry else None
    return task and known_task(task)


def _pipeline_for(found: _Found, task: str | None) -> str | None:
    """The pipeline that the model calls for, if the task's own does not have its protocol."""
    if task is None:
        return None
    if _runs_onnx(found, task):
        return ONNX_TYPE
    model = MODELS.get(found.source.model_type(task), task) if found.source else type(found.model)
    protocols = {name: getattr(cls, "model_protocol", None) for name, cls in PIPELINES.modules.get(task, {}).items()}
    able = [name for name, each in protocols.items() if each and isinstance(model, type) and issubclass(model, each)]
    return able[0] if able and protocols.get(task) and task not in able else None


def _runs_onnx(found: _Found, task: str | None) -> bool:
    """Whether the model is a ready ONNX file, and the task has a pipeline of its own for those."""
    if task is None or PIPELINES.get(ONNX_TYPE, task) is None:
        return False
    return runs_onnx(found.source, task) if found.source else type(found.model) is MODELS.get(ONNX_TYPE, task)


def _preprocessor(
    given: Any, user: UserConfig, origin: str, folder: FolderConfig, task: str | None, repository: Repository | None
) -> tuple[list[Any], Any]:
    """The steps of the highest level that has any, and the preprocessor that they make."""
    steps = preprocessor_steps(given)
    where = _ARGUMENTS if steps else origin if user.preprocessor else FILE_NAME
    with blaming(f"{where}: 'preprocessor'", folder.remote_code_note if where == FILE_NAME else ""):
        steps = steps or user.preprocessor or steps_from_folder(folder.preprocessor, task)
        return steps, build_preprocessor(steps, task, repository)


def _load(
    source: Source, cls: type[Pipeline], task: str | None, device: str | None, loading: Mapping[str, Any], origin: str
) -> tuple[Any, dict[str, Any]]:
    """What the pipeline is handed as its model, and the config section that loads it again."""
    if not cls.runs_registered_models(task) and not source.asked.type:
        if source.options or source.asked.adapter:
            key = next(iter(source.options), "adapter")
            raise ConfigError(f"{origin}: no model class is registered for {task} to take 'model.{key}'.")
        repository = source.repository
        repository.fetch(repository.files)
        return str(repository.folder / (repository.graph or "")), source.pinned
    with blaming(f"{origin}: 'model.type'") if source.asked.type else contextlib.nullcontext():
        model_cls = cls.forced_model_class or choose_model(source, cls.model_task or task)
    if not issubclass(model_cls, Model):
        raise RegistryError(f"{model_cls.__name__} is used as a model, but does not extend modelyard.Model.")
    model_cls.check_options({key: value for key, value in source.options.items() if key in loading}, _ARGUMENTS, "")
    model_cls.check_options(source.options, origin, "model.")
    model = load_model(model_cls, source, device)
    return model, model.config


def _construct(choice: Choice, origin: Origin, model: Any, device: str | None) -> Pipeline:
    """The pipeline has its parts before its constructor runs, since a plugin's may never call the base's."""
    cls = choice.cls
    if origin.preprocessor is not None and "preprocessor" not in named_parameters(cls):
        raise ConfigError(f"{cls.__name__} takes no preprocessor. Add the parameter to its constructor.")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(cls).parameters.values())
    parts = offered(cls, model=model, preprocessor=origin.preprocessor, device=device)
    arguments = {**choice.arguments, **(choice.defaults if takes_any else {}), **parts}
    check_arguments(cls, arguments)
    pipe = cls.__new__(cls, **arguments)
    pipe._take_parts(origin, model, None if cls.forced_model_class else device, {})
    cls.__init__(pipe, **arguments)
    if pipe.preprocessor is None:  # its constructor took the user's, and dropped it
        pipe.preprocessor = origin.preprocessor
    return pipe
