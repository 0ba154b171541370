"""Lets transformers' `AutoConfig`, `AutoModel` and `pipeline` open a model whose `model_type` is `onnx-base`."""

import contextlib
import copy
import glob
import os
import posixpath
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from modelyard.errors import ConfigError, ModelError, require
from modelyard.files import staged_file
from modelyard.hub import LocalFolder
from modelyard.hub.onnx_files import read_outline
from modelyard.models.source import CONFIG_NAME, find_graph
from modelyard.pipelines import build_pipeline
from modelyard.runtime.devices import choose_device, wants_cuda
from modelyard.tasks import Tasks

torch: Any = require("torch", extra="torch", purpose="The transformers bridge")
transformers: Any = require("transformers", extra="torch", purpose="The transformers bridge")

__all__ = ["OnnxConfig", "OnnxModel", "OnnxPipeline", "register"]

_HUB_KEYS = ("revision", "cache_dir", "token", "force_download", "local_files_only")
# transformers hands these to every model. They concern adapters, remote code and its own bookkeeping.
_UNASKED = ("_from_auto", "_from_pipeline", "adapter_kwargs", "trust_remote_code", "code_revision", "name_or_path")


def register() -> None:
    """Add `onnx-base` to transformers, as a model type and as a task. Calling it again does nothing."""
    tasks = transformers.pipelines.PIPELINE_REGISTRY
    transformers.AutoConfig.register(Tasks.onnx_base, OnnxConfig, exist_ok=True)
    transformers.AutoModel.register(OnnxConfig, OnnxModel, exist_ok=True)
    if Tasks.onnx_base not in tasks.supported_tasks:
        tasks.register_pipeline(Tasks.onnx_base, OnnxPipeline, pt_model=OnnxModel)


class OnnxConfig(transformers.PreTrainedConfig):  # type: ignore[misc]
    """`model_path` is the ONNX file within the folder. It is needed only where there are several."""

    model_type = Tasks.onnx_base
    model_path: str | None = None


class OnnxModel(transformers.PreTrainedModel):  # type: ignore[misc]
    """An ONNX file. It takes arrays or tensors by name, and gives a dict of NumPy arrays."""

    config_class = OnnxConfig

    def __init__(self, config: OnnxConfig, graph: Path | None = None, device: Any = "cpu", **options: Any) -> None:
        if graph is None:
            raise ConfigError("An ONNX model cannot be made from a config alone. Use from_pretrained.")
        super().__init__(config)
        self._graph, self._options = graph, options
        self._open(device)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], *, config: Any = None, **options: Any) -> Self:
        """`options` are the hub's usual keywords, `device`, and modelyard's load keys such as `threads`."""
        options = {key: value for key, value in options.items() if key not in _UNASKED and value is not None}
        hub = {key: options.pop(key) for key in _HUB_KEYS if key in options}
        subfolder = options.pop("subfolder", "")
        if "device_map" in options:
            options["device"] = options.pop("device_map")
        if (dtype := options.pop("dtype", "auto")) != "auto":
            raise ConfigError(f"{name_or_path} is an ONNX file, whose types are fixed. Leave out dtype={dtype}.")
        if not isinstance(config, OnnxConfig):
            config = OnnxConfig.from_pretrained(config or name_or_path, subfolder=subfolder, **hub)
        config = copy.deepcopy(config)
        config.name_or_path, config.model_path = str(name_or_path), options.pop("model_path", config.model_path)
        return cls(config, _fetch_graph(str(name_or_path), subfolder, config.model_path, hub), **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the ONNX file, its external weights and `config.json`."""
        folder, config = Path(save_directory), copy.deepcopy(self.config)
        config.model_path = self._graph.name
        sources = {name: self._graph.parent / name for name in (self._graph.name, *self.pipe.model.outline.data_files)}
        if gone := [path for path in sources.values() if not path.is_file()]:
            raise ModelError(f"Cannot save this model: its source, {gone[0]}, is gone.")
        with contextlib.ExitStack() as stack:  # everything is written before anything is renamed, the config last
            config.to_json_file(stack.enter_context(staged_file(folder / CONFIG_NAME)))
            for name, source in sources.items():
                shutil.copyfile(source, stack.enter_context(staged_file(folder / name)))

    def forward(self, inputs: Any = None, /, **named: Any) -> dict[str, Any]:
        if inputs is not None and named:
            raise ConfigError("Give the inputs as one argument or by name, not both.")
        outputs: dict[str, Any] = self.pipe.model(_on_cpu(named if inputs is None else inputs))
        return outputs

    @property
    def device(self) -> Any:
        return torch.device(self.pipe.device)

    @property
    def dtype(self) -> None:
        """Each input and output has its own."""

    def to(self, device: Any) -> Self:
        """Open the file again on that device, unless it is there already."""
        if self._placed(device) != self.pipe.device:
            self._open(device)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device)

    def _open(self, device: Any) -> None:
        self.pipe = build_pipeline(
            Tasks.onnx_base, self._graph, preprocessor=_on_cpu, device=self._placed(device), **self._options
        )

    def _placed(self, device: Any) -> str:
        name = ("cpu" if device < 0 else f"cuda:{device}") if isinstance(device, int) else str(device)
        return str(choose_device(name, auto_gpu=wants_cuda(self._options.get("providers"))))


class OnnxPipeline(transformers.Pipeline):  # type: ignore[misc]
    """Calls go to modelyard's pipeline, since transformers batches only with a tokenizer or a feature extractor."""

    _load_tokenizer = _load_processor = _load_image_processor = _load_video_processor = False
    _load_feature_extractor = False

    def __init__(self, model: OnnxModel, task: str = Tasks.onnx_base, device: Any = None, **options: Any) -> None:
        if not isinstance(model, OnnxModel):
            raise ConfigError(f"{task} runs an ONNX model, not a {type(model).__name__}.")
        if device is not None or model.device.type == "cpu":
            model.to("auto" if device is None else device)
        super().__init__(model, task=task, device=model.device)
        self._defaults = {key: value for key, value in options.items() if key not in ("dtype", "local_files_only")}
        self([])  # checks the options

    def __call__(self, inputs: Any, **options: Any) -> Any:
        options = {**self._defaults, **options}
        if options.pop("num_workers", None):
            raise ConfigError(f"{self.task} has no preprocessing to share out. Leave out num_workers.")
        return self.model.pipe(inputs, **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """The base class would add this module's source, which then needs `trust_remote_code` to be opened."""
        self.model.save_pretrained(save_directory)

    def _sanitize_parameters(self) -> tuple[dict[str, Any], ...]:
        return {}, {}, {}

    def preprocess(self, inputs: Any) -> Any:
        return self.model.pipe.preprocess(inputs)

    def _forward(self, inputs: Any) -> Any:
        return self.model(inputs)

    def postprocess(self, outputs: Any) -> Any:
        return outputs


def _on_cpu(inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return {name: _on_cpu(value) for name, value in inputs.items()}
    return inputs.detach().cpu() if isinstance(inputs, torch.Tensor) else inputs


def _fetch_graph(name: str, subfolder: str, model_path: str | None, hub: Mapping[str, Any]) -> Path:
    """It calls the hub's client directly, so that `token`, `cache_dir` and the rest mean what they usually do."""

    def fetch(patterns: Iterable[str]) -> Path:
        if Path(name).is_dir():
            return Path(name, subfolder)
        from huggingface_hub import snapshot_download

        allowed = [posixpath.normpath(posixpath.join(glob.escape(subfolder), pattern)) for pattern in patterns]
        return Path(snapshot_download(name, allow_patterns=allowed, **hub), subfolder)

    repository = LocalFolder(fetch([CONFIG_NAME, glob.escape(str(model_path)) if model_path else "*.onnx"]))
    repository.graph = model_path
    graph = find_graph(repository)
    if data := read_outline(repository.folder / graph).data_files:
        fetch(glob.escape(posixpath.join(posixpath.dirname(graph), file)) for file in data)
    return repository.folder / graph
