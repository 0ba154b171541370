"""Which task a model is for, and which class and backend run it. Classes are found by their registered names."""

import contextlib
import re
from typing import Any

from modelyard.config.folder import FILE_NAME
from modelyard.errors import ConfigError, ModelError, ModelyardError, blaming, warn
from modelyard.hub.onnx_files import read_outline
from modelyard.hub.sources import gguf_refusal
from modelyard.models.adapted import adapter_of
from modelyard.models.source import CONFIG_NAME, Source, find_graph, folder_world_size
from modelyard.models.weights import open_tensors
from modelyard.registry import MODELS, PIPELINES
from modelyard.registry.tasks import task_named
from modelyard.tasks import Tasks

ONNX_TYPE = "onnx"
"""The name of the model class, and of the pipeline if it needs its own, with which a task runs a ready ONNX file."""

TORCH_TYPE = "transformers"
"""The name of the model class with which a task runs any architecture on torch."""

TASK_KEY = "modelyard.task"
"""In an ONNX file's metadata, it names the file's task."""

_TRAINED_HEADS = re.compile(r"For(?:\w+Classification|QuestionAnswering|MultipleChoice)\b")
_HEAD_TENSORS = ("classifier.", "classification_head.", "qa_outputs.", "score.")
_QUANTISERS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # before config.json had a key for it


def choose_model(source: Source, task: str | None) -> Any:
    """The class that loads `source` for a task. No weights are downloaded yet."""
    task = task if task in MODELS.modules else task_named(task).model_task
    name, kind = source.repository.source, source.model_type(task)
    if runs_onnx(source, task):
        if cls := MODELS.get(ONNX_TYPE, task or Tasks.onnx_base):
            return cls
        able = ", ".join(each for each, classes in MODELS.modules.items() if ONNX_TYPE in classes)
        raise ModelError(f"{task} cannot run the ONNX file {name}. These tasks can: {able}.")
    if isinstance(kind, type):
        return kind

    task = task or Tasks.text_generation
    named, split, on_torch = (MODELS.get(each, task) for each in (kind, f"{kind}-split", TORCH_TYPE))
    backend = source.options.get("backend") or source.folder_config.model.get("backend")
    splits = split and split.architecture is named
    if splits and (source.options.get("world_size") or folder_world_size(source.repository)) not in (None, 1):
        return split
    if on_torch and backend == "torch" and (_builds_graphs(named) if named else not source.asked.type):
        on_torch.check_source(source)
        return on_torch
    if named and (backend or source.asked.type or not _only_torch_can(source, named, on_torch)):
        return named
    if on_torch and not backend and kind == source.checkpoint_config.get("model_type") and on_torch.fits(source):
        return on_torch

    check_format(source)
    if kind is None and "pretrained_cfg" in source.checkpoint_config:
        raise ModelError(
            f"{name} is in timm's format, which modelyard does not read. "
            "Use a checkpoint in transformers' format, such as microsoft/resnet-50."
        )
    if kind is None:
        raise source.repository.listing_error or ModelError(
            f"{name} is not a model folder: it has no {CONFIG_NAME} with a model_type, "
            f"and no {FILE_NAME} with a model.type."
        )
    with blaming(f"Cannot load {name}", source.folder_config.remote_code_note):
        return MODELS.require(kind, task)


def choose_task(source: Source, base: type = object, *, opens_graph: bool = True) -> str | None:
    """The task that the folder names, else the one that its head is for, else the foremost that its type serves.

    Only the tasks count whose class for it extends `base`. A ready ONNX file is asked too, if `opens_graph`.
    """
    kind, named = source.model_type(None), task_named(source.folder_config.task).name
    tasks = [task for task, classes in MODELS.modules.items() if kind in classes and issubclass(classes[kind], base)]
    if source.has_only_onnx and not source.asked.type and not source.folder_config.model.get("type"):
        tasks = [task for task in tasks if MODELS.get(ONNX_TYPE, task) or not _builds_graphs(MODELS.get(kind, task))]
        if named or not tasks:
            return named or (_task_of_graph(source) if opens_graph else Tasks.onnx_base)
    if named and (named in tasks or not tasks):
        return named
    runnable = [task for task in MODELS.modules if (cls := MODELS.get(TORCH_TYPE, task)) and issubclass(cls, base)]
    borrowing = [task for task in PIPELINES.modules if task_named(task).model_task in {*tasks, *runnable} - {task}]
    made_for = [task for task in (*tasks, *runnable, *borrowing) if recognises(task, source)]
    if not (made_for or tasks):
        check_format(source)
    return max(made_for or tasks, key=lambda task: task_named(task).priority, default=None)


def check_source(source: Source, cls: Any) -> None:
    """Refuse what the class cannot load, before the weights are downloaded."""
    if cls.backend_kind not in (None, "file"):
        check_format(source)
    elif (adapter := adapter_of(source.repository)) and (source.asked.adapter or cls.backend_kind):
        raise ConfigError(f"{cls.__name__} cannot merge the adapter {adapter.source}. Pass adapter=False.")
    check_head(source, cls)


def check_format(source: Source) -> None:
    """Name the formats of other engines, which hold weights that are already rounded."""
    name, files, config = source.repository.source, source.repository.files, source.checkpoint_config
    if not source.has_weights and any(file.lower().endswith(".gguf") for file in files):
        raise ModelError(gguf_refusal(name))
    if config.get("quantization") and source.has_weights:
        method = "MLX"
    elif isinstance(stated := config.get("quantization_config"), dict) and stated:
        method = str(stated.get("quant_method") or "an unnamed method")
    else:
        method = next((method for file, method in _QUANTISERS.items() if file in files), "")
    if method:
        adapter = adapter_of(source.repository)  # QLoRA trains on such a base, and the adapter's config names it
        raise ModelError(
            f"{name} is already quantised, with {method.upper() if method in ('awq', 'gptq') else method}, and "
            "modelyard applies no quantization_config. Load the model that it was made from, which its card names as "
            f"base_model, with {f'adapter={adapter.source!r} and ' if adapter else ''}precision='int8' or 'int4'."
        )


def check_head(source: Source, cls: Any) -> None:
    """A checkpoint's trained head is never swapped for another, and never dropped in silence."""
    saved_by = " ".join(map(str, source.checkpoint_config.get("architectures") or ()))
    head, trained = getattr(cls, "head_suffix", None), _TRAINED_HEADS.findall(saved_by)
    if head is None or not trained or head in trained:
        return
    tasks = " or ".join(task for task in MODELS.modules if recognises(task, source))
    found = f"{source.repository.source} is a {saved_by}" + (f", whose task is {tasks}." if tasks else ".")
    if head:
        raise ModelError(f"{found} It is not {cls.described_as}.")
    warn(f"{found} This task leaves its head out, so its results are not those that it was trained to give.")


def check_unnamed_head(source: Source, cls: Any) -> None:
    """Once the weights are here: a config may name no class, or a class of its author's own."""
    if getattr(cls, "head_suffix", None) != "" or _TRAINED_HEADS.search(
        str(source.checkpoint_config.get("architectures"))
    ):
        return
    names = (name for path in source.repository.folder.glob("model*.safetensors") for name in open_tensors(path))
    if found := next((name for name in names if name.startswith(_HEAD_TENSORS)), None):
        warn(f"{source.repository.source} has a trained head, such as {found!r}. This task leaves its head out.")


def recognises(task: str, source: Source) -> bool:
    test = task_named(task).recognises
    return test is not None and test(source.checkpoint_config, source.repository.files)


def runs_onnx(source: Source, task: str | None) -> bool:
    """Whether a ready ONNX file is what runs for this task, because nothing else is named or could be built."""
    kind, classes = source.model_type(task), MODELS.modules.get(task or "", {})
    if source.asked.type or (source.folder_config.model.get("type") and source.folder_config.serves(task)):
        return bool(kind == ONNX_TYPE)
    if source.repository.graph or task == Tasks.onnx_base:
        return True
    return source.has_only_onnx and ONNX_TYPE in classes and (kind not in classes or _builds_graphs(classes[kind]))


def _builds_graphs(cls: Any) -> bool:
    """Such a class needs source weights. Any other may well know what to do with an ONNX file."""
    return getattr(cls, "backend_kind", None) == "graphs"


def _only_torch_can(source: Source, named: Any, on_torch: Any) -> bool:
    """Whether its config has a setting that the graph lacks, and the torch backend could run it as it was asked to."""
    folder = source.folder_config
    if not (on_torch and _builds_graphs(named)) or folder.export or folder.model.get("type"):
        return False
    try:
        named.settings_of(named.read_config(source.repository), source.repository.folder)
    except ModelError:
        with contextlib.suppress(ModelyardError):
            on_torch.check_options(source.options, "model", "")
            return bool(on_torch.fits(source))
    return False


def _task_of_graph(source: Source) -> str:
    path = source.repository.folder / find_graph(source.repository)
    task = task_named(read_outline(path).metadata.get(TASK_KEY)).name or Tasks.onnx_base
    if MODELS.get(ONNX_TYPE, task) is None:
        raise ModelError(
            f"{path} names its task as {task!r}, for which nothing here runs an ONNX file. "
            f"Install the plugin that adds it, or ask for the task {Tasks.onnx_base}."
        )
    return task
