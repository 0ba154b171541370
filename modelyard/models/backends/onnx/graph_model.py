"""The base of models whose ONNX graphs are built from their weights."""

import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import field_validator

from modelyard import gpu_check, graphs, kernels
from modelyard.config import FolderConfig, LoadOptions, Precision, Record, check
from modelyard.config.loading import draft_section
from modelyard.errors import ConfigError, DeviceError, ModelError, PipelineError, warn
from modelyard.files import read_settings
from modelyard.graphs.files import graph_files, join_files, new_graph
from modelyard.graphs.graph import Graph
from modelyard.graphs.native.operators import NotNativeError
from modelyard.graphs.precision import Kernels, Target
from modelyard.hub import Repository
from modelyard.hub.onnx_files import read_outline
from modelyard.models import lora, rope, stacked_experts
from modelyard.models.adapted import Adapted, adapter_of
from modelyard.models.protocols import Checkpoint
from modelyard.models.source import CONFIG_NAME
from modelyard.models.weights import Prefix, Weights, weight_files
from modelyard.registry import MODELS, known_keys
from modelyard.runtime import cuda, graph_cache
from modelyard.runtime.devices import CPU_PROVIDER, Device, choose_device, parse_device, wants_cuda
from modelyard.runtime.session import Session

GraphRecipe = Callable[[Graph, Weights, Target], None]


class Settings(Record, extra="ignore"):
    """The keys of `config.json` that an architecture reads.

    Declare every key that changes what the model computes. Where the graph implements only some values of one, type it
    as a `Literal` of those, so that the others are refused.
    """

    quantization_config: None = None
    pruned_heads: dict[str, Any] = {}

    @field_validator("quantization_config", "pruned_heads", mode="before")
    @classmethod
    def _absent(cls, value: Any) -> Any:
        if value:
            raise ValueError("modelyard builds from whole, unquantised weights; use those, with `precision`")
        return value


class ExportOptions(Record):
    external_data: bool | None = True
    """Whether weights get a file of their own, which loads faster. None: only if they do not fit in the graph's."""


class GraphModel(Checkpoint):
    """Builds its graphs on first use, keeps them in the graph cache, and opens exported ones as they are."""

    backend_kind = "graphs"
    precision: Precision
    sessions: dict[str, Session]

    Settings: ClassVar[type[Settings]] = Settings
    settings: Any

    weights_prefix: ClassVar[Prefix] = ""
    """What some checkpoints put before every tensor's name, such as `model.`, or a tuple of such."""

    unused_weights: ClassVar[tuple[str, ...]] = ()
    """Patterns of tensors that are rightly left out. Any other that no graph reads means an unsupported setting."""

    ExportOptions: ClassVar[type[ExportOptions]] = ExportOptions
    graph_names: ClassVar[tuple[str, ...]]
    optional_graph_names: ClassVar[tuple[str, ...]] = ()
    unused_graph_names: ClassVar[tuple[str, ...]] = ()
    """Graphs that older exports hold. They are copied with the rest, and never run."""

    session_defaults: ClassVar[Mapping[str, Any]] = {}
    """The `session_options` that its graphs run best with. The user's come before them."""

    fp32_on_cuda: ClassVar[bool] = True
    generation_keys: ClassVar[tuple[str, ...]] = ()
    """Which of the load keys that serve only generation it has a use for."""

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)
        self._options = self._load_options(options)
        self._folder = Path(model_dir).absolute()
        folder_config = FolderConfig.read(self._folder)
        self._export = folder_config.export
        self._check_exported_graphs(folder_config)
        self.checkpoint_config = self.read_config(self.repository)
        self.settings = self.settings_of(self.checkpoint_config, self._folder)
        try:
            self._open_on(device)
        except gpu_check.UnfitGpuError as error:
            error.raise_unless_auto(self._export.device if self._export else device)
            self._open_on("cpu")

    def recipes(self, options: Any) -> Mapping[str, GraphRecipe]:
        """How to build each of `graph_names`, and any of `optional_graph_names`, given the `ExportOptions`."""
        raise NotImplementedError

    @classmethod
    def read_config(cls, repository: Repository) -> dict[str, Any]:
        """The checkpoint's `config.json`. Override it to translate a dialect."""
        return read_settings(repository.folder / CONFIG_NAME)

    @classmethod
    def settings_of(cls, config: Mapping[str, Any], folder: Path) -> Any:
        return check(cls.Settings, config, origin=f"{folder / CONFIG_NAME} is not supported", error=ModelError)

    @classmethod
    def weight_files(cls, repository: Repository) -> list[str]:
        return weight_files(repository)

    @classmethod
    def open_weights(cls, repository: Repository, settings: Any) -> Weights:
        return Weights(repository.folder, cls.weight_files(repository), cls.weights_prefix)

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        if FolderConfig.read(repository.folder).export:
            names = cls.graph_names + cls.optional_graph_names + cls.unused_graph_names
            return [*cls.side_files(repository), *(file for name in names for file in graph_files(name))]
        return [*cls.side_files(repository), *cls.weight_files(repository), *lora.adapter_files(repository.files)]

    def export(self, folder: Path, **options: Any) -> dict[str, Any]:
        checked = check(self.ExportOptions, options, origin="export")
        if self._export and options:
            raise ConfigError(f"{self._folder} is an export, and can only be copied. Export the source model again.")
        self.repository.copy((self.files if self._export else self.side_files)(self.repository), folder)
        if self._export:
            return self._export.model_dump(exclude_none=True)
        self._build(folder, checked, "portable")
        for name in () if checked.external_data else self.recipes(checked):
            join_files(folder, name, required=checked.external_data is False)
        return {"device": self._device.kind, "precision": self.precision, **_on_hub(self.repository)}

    def close(self) -> None:
        self.sessions = {}

    @classmethod
    def _load_options(cls, options: Mapping[str, Any], origin: str = "model", prefix: str = "") -> LoadOptions:
        checked = check(LoadOptions, options, origin=origin, prefix=prefix)
        for key in ("attention_cache_mb", "draft_model", "prefix_cache_mb"):
            if getattr(checked, key) is not None and key not in cls.generation_keys:
                raise ConfigError(f"{origin}: {cls.__name__} has no use for '{prefix}{key}'. Drop it.")
        if checked.backend == "torch":
            raise ConfigError(f"{cls.__name__} cannot run on backend='torch'. Leave that option out.")
        if checked.draft_model is not None:
            draft_section(checked.draft_model, origin, prefix)
        if checked.world_size not in (None, 1):
            raise ConfigError(
                f"{origin}: '{prefix}world_size' is {checked.world_size}, but {cls.__name__} runs in one process. "
                "Pass world_size=1. Only GPT-2 and GPT-3 are split over ranks, by build_pipeline."
            )
        return checked

    def _check_exported_graphs(self, config: FolderConfig) -> None:
        """Another task's graph may have the same name and inputs, as T5's encoders do, and compute something else."""
        if not (config.modelyard and config.export) or type(self) in MODELS.modules.get(config.task or "", {}).values():
            return
        exported = {name.removesuffix(".onnx") for name in config.modelyard.files if name.endswith(".onnx")}
        needed = exported.difference(self.optional_graph_names, self.unused_graph_names)
        if exported and needed != set(self.graph_names):
            raise ModelError(
                f"{self.repository.source} was exported for {config.task}, and its graphs do not serve this task. "
                "Export the source model again, for the task that you need."
            )

    def _open_on(self, name: str | None) -> None:
        self._device, self.precision = self._place(name)
        gpu_check.require(self._device)  # what every graph needs, before this one is built
        self.device = str(self._device)
        self.kernels = choose_kernels(self._options, self._device, exported=bool(self._export))
        self.sessions = self._open_sessions(self._folder) if self._export else self._open_or_fall_back()

    def _place(self, name: str | None) -> tuple[Device, Precision]:
        precision, export = self._options.precision, self._export
        if export:
            asked = parse_device(name)
            if precision not in (None, export.precision) or (asked and asked.kind != export.device):
                raise ConfigError(
                    f"{self._folder} was exported for {export.precision} on {export.device}, and runs only so. "
                    "For another precision or device, export the source model again."
                )
            return choose_device(asked or export.device), export.precision

        gpu_kernels = self.fp32_on_cuda or precision != "fp32"
        device = choose_device(name, auto_gpu=gpu_kernels and wants_cuda(self._options.providers))
        if device.kind == "cuda" and not gpu_kernels:
            raise DeviceError("CUDA has no fused kernel for generation in fp32. Use precision='fp16', or device='cpu'.")
        return device, precision or ("fp16" if device.kind == "cuda" else "fp32")

    def _open_or_fall_back(self) -> dict[str, Session]:
        try:
            return self._open_cached()
        except NotNativeError as reason:
            if self._options.kernels == "native":
                raise ModelError(f"{type(self).__name__} cannot run on kernels='native': {reason}.") from None
        self.kernels = "portable"
        return self._open_cached()

    def _open_cached(self) -> dict[str, Session]:
        key = graph_cache.GraphKey(
            source=(adapter_of(self.repository) or self.repository).source,
            folder=str(self._folder.resolve()),
            graph=f"{type(self).__name__}: {', '.join(self.graph_names)} ({self.kernels})",
            precision=self.precision,
            device=self._device.kind,
            fingerprint=self._fingerprint(),
        )
        options = self.ExportOptions()
        return graph_cache.load(key, lambda folder: self._build(folder, options, self.kernels), self._open_sessions)

    def _open_sessions(self, folder: Path) -> dict[str, Session]:
        self._graph_folder = folder
        present = [name for name in self.optional_graph_names if (folder / graph_files(name)[0]).exists()]
        names = [*self.graph_names, *present]
        paths = {name: folder / graph_files(name)[0] for name in names}
        gpu_check.require(self._device, paths.values())
        if self._export and self._device.kind == "cuda" and "decoder" in paths:
            _warn_of_ties(paths["decoder"])
        libraries = [str(kernels.support().library)] if self.kernels == "native" else []
        wanted = {**self.session_defaults, **self._options.session_options}
        options = self._options.model_copy(update={"session_options": wanted})
        return {name: Session(path, self._device, options, libraries) for name, path in paths.items()}

    def _session(self, name: str) -> Session:
        if not (session := self.sessions.get(name)):
            raise PipelineError("The model is closed.")
        return session

    def _graph_size(self, name: str) -> int:
        """In bytes, with its weights."""
        paths = [self._graph_folder / file for file in graph_files(name)]
        return sum(path.stat().st_size for path in paths if path.exists())

    def _build(self, folder: Path, options: Any, kernels: Kernels) -> None:
        weights = self.open_weights(self.repository, self.settings)
        for name, recipe in self.recipes(options).items():
            with new_graph(folder, name) as graph:
                recipe(graph, weights, Target(self.precision, self._device.kind, kernels))
                if self._device.kind == "cuda":
                    _check_sizes(graph)
        weights.check_all_read(type(self).__name__, self.unused_weights)

    def _fingerprint(self) -> str:
        """Everything that the graphs depend on: the settings, the weight files' identity, and the code that builds."""
        names = [*self.weight_files(self.repository), *lora.adapter_files(self.repository.files)]
        stats = [(self._folder / name).stat() for name in names]
        weights = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        return f"{self.settings!r} {weights} {_code_digest(self._authors())}"

    def _authors(self) -> Sequence[type]:
        """The classes whose code writes the graphs."""
        return type(self).__mro__[:-1]


def _check_sizes(graph: Graph) -> None:
    for name, constant in graph.constants.items():
        if (size := math.prod(constant.shape)) > cuda.MOST_ELEMENTS:
            raise gpu_check.UnfitGpuError(f"{name} has {size:,} elements, which is more than CUDA's kernels can index.")


def _warn_of_ties(decoder: Path) -> None:
    if any(operator == "TopK" for _, operator in read_outline(decoder).operators):
        warn(
            f"{decoder.parent} is an older export. On a GPU, its cross-attention goes to the wrong tokens in a step of "
            "more than 256. Export the source model again."
        )


def _on_hub(repository: Repository) -> dict[str, Any]:
    """Where `verify` finds an export's source again. No path of this machine is written down."""
    adapter = repository.pinned if isinstance(repository, Adapted) else None
    if not repository.revision or isinstance(adapter, str):
        return {}
    found = {"source": repository.source, "revision": repository.revision}
    return found if adapter is None else {**found, "adapter": adapter}


def _code_digest(classes: Iterable[type]) -> str:
    files = sorted(Path(graphs.__file__).parent.rglob("*.py"))
    files += [Path(str(module.__file__)) for module in (lora, rope, stacked_experts)]
    digest = hashlib.sha256()
    for base in classes:
        path = Path(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        if path.is_file():
            files.append(path)
        else:  # defined in a notebook, where the next run may define it differently
            digest.update(os.urandom(16))
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def choose_kernels(options: LoadOptions, device: Device, *, exported: bool) -> Kernels:
    """Only `auto` may fall back."""
    if options.kernels == "portable":
        return "portable"
    providers = {entry if isinstance(entry, str) else entry[0] for entry in options.providers or ()}
    if exported:
        obstacle = "an export holds portable graphs. Load the source model instead"
    elif device.kind != "cpu" or providers - {CPU_PROVIDER}:
        obstacle = "native kernels run on the CPU provider alone. Use device='cpu', and no other provider"
    elif options.session_options.get("optimized_model_filepath"):
        obstacle = "optimized_model_filepath asks for a file that other programs can open"
    elif not kernels.support().library:
        obstacle = kernels.support().reason
    else:
        return "native"
    if options.kernels == "native":
        raise DeviceError(f"Cannot use kernels='native': {obstacle}.")
    return "portable"
