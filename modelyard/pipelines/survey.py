"""What loading a model would come to, found without its weights."""

import importlib.util
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelyard.config import LOAD_KEYS, FolderConfig, LoadOptions
from modelyard.errors import ConfigError, require, suggest
from modelyard.models.adapted import adapter_of
from modelyard.models.backends.onnx.graph_model import GraphModel, choose_kernels
from modelyard.models.choice import check_source, choose_model, choose_task
from modelyard.models.footprint import count_parameters, graph_footprint, read_tensors, torch_footprint, used_tensors
from modelyard.models.source import Source, name_graph, open_source
from modelyard.models.weights import weight_files
from modelyard.pipelines.choice import choose_pipeline, known_task
from modelyard.preprocessors.base import build_preprocessor, steps_from_folder, steps_of
from modelyard.runtime.devices import CPU


class Survey(NamedTuple):
    source: str
    adapter: str | None
    model_type: str | None
    task: str
    backend: str
    parameters: int | None
    size: int  # of the files that it needs, in bytes
    to_download: int
    memory: Mapping[str, int]  # for the weights on a CPU, by precision


def survey(name: str, task: str | None = None, **keys: Any) -> Survey:
    """`keys` are load keys. It raises what `build_pipeline` would, as far as the small files show."""
    if unknown := sorted(keys.keys() - LOAD_KEYS):
        raise ConfigError(f"{unknown[0]!r} is not a load key. {suggest(unknown[0], LOAD_KEYS)}")
    source = open_source({"source": name, **keys}, "info")
    repository = source.repository
    if not (task := task or source.folder_config.task or choose_task(source, opens_graph=False)):
        choose_model(source, None)  # as a rule, it says what is wrong with the model
        raise ConfigError(f"The files of {repository.source} do not say what its task is. Name one with --task.")
    task = known_task(task)
    folder = source.folder_config if source.folder_config.serves(task) else FolderConfig()
    pipeline = choose_pipeline(task, folder).cls
    cls = pipeline.forced_model_class or choose_model(source, pipeline.model_task or task)
    cls.check_options(source.options, "info", "")
    check_source(source, cls)

    if cls.backend_kind == "file":  # only the graph itself says which other files it needs
        graph = name_graph(repository)
        files = {each for each in repository.files if each.startswith(graph)}
        backend, parameters, memory = "ONNX Runtime, on a ready file", None, {"as it is": _size(source, files)}
    else:
        files = set(repository.files.intersection(cls.files(repository)))
        backend, parameters, memory = _weigh(source, cls, files)
        default = [{"type": pipeline.default_preprocessor}] if pipeline.default_preprocessor else []
        steps = steps_from_folder(folder.preprocessor, task) or default
        for step in steps_of(build_preprocessor(steps, task, repository)):
            files |= repository.files.intersection(step.files(repository) if hasattr(step, "files") else ())

    adapter = merged.source if (merged := adapter_of(repository)) else None
    missing = {each for each in files if not repository.has_fetched(each)}
    sizes = _size(source, files), _size(source, missing)
    return Survey(repository.source, adapter, source.model_type(task), task, backend, parameters, *sizes, memory)


def _weigh(source: Source, cls: Any, files: set[str]) -> tuple[str, int | None, dict[str, int]]:
    """The backend, the number of parameters, and the memory in each precision."""
    repository, architecture = source.repository, getattr(cls, "architecture", cls)
    if cls.backend_kind is None:
        return f"its own class, {cls.__name__}", None, {}
    if export := source.folder_config.export:
        graphs = {name for name in files if ".onnx" in name}
        return f"ONNX graphs, exported for {export.device}", None, {export.precision: _size(source, graphs)}
    if builds := issubclass(architecture, GraphModel):
        architecture.settings_of(architecture.read_config(repository), repository.folder)
    names = architecture.weight_files(repository) if builds else weight_files(repository)
    needs_torch = cls.backend_kind != "graphs" or not names[-1].endswith(".safetensors")
    if needs_torch and not importlib.util.find_spec("torch"):
        require("torch", extra="torch", purpose=f"Loading {repository.source}")
    tensors = read_tensors(repository, names, source.checkpoint_config)
    parameters = count_parameters(used_tensors(cls, tensors) if cls.backend_kind == "graphs" else tensors)
    if cls.backend_kind != "graphs":
        return "torch" + ", split over ranks" * (cls.backend_kind == "ranks"), parameters, torch_footprint(tensors)
    kernels = choose_kernels(LoadOptions(**source.options), CPU, exported=False)
    return f"ONNX graphs, with {kernels} kernels", parameters, graph_footprint(cls, tensors, native=kernels == "native")


def _size(source: Source, names: set[str]) -> int:
    return sum(map(source.repository.size, names))
