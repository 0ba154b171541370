"""An ONNX Runtime session that is on the device it says, and whose failures are modelyard's errors."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelyard.config import LoadOptions
from modelyard.config.tuning_results import TuningResults, read_results
from modelyard.errors import ConfigError, DeviceError, ModelError, suggest, warn
from modelyard.runtime.devices import CPU_PROVIDER, CUDA_PROVIDER, Device, prepare_cuda
from modelyard.runtime.library import onnxruntime
from modelyard.runtime.process import Owner, keep_after_fork
from modelyard.runtime.resources import default_threads

Array = NDArray[Any]

_ENTRY_PREFIXES = ("session.", "optimization.", "mlas.", "ep.")  # ONNX Runtime publishes no list of the keys
_ENTRIES = {
    # Long enough for threads to stay awake between two tokens. The default, some 55 ms, starves the next session.
    "session.intra_op.spin_duration_us": "2000",
    "session.prepack.enable_parallel": "1",  # packing the weights is most of a start
}


class Port(NamedTuple):
    """A graph's input or output. An axis whose size varies is given by name. What NumPy has no type for is `object`."""

    dtype: np.dtype[Any]
    shape: tuple[Any, ...]


class View(NamedTuple):
    """Contiguous memory that a graph reads or writes in place. Whoever made the view keeps the memory alive."""

    device: Device
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    address: int

    @classmethod
    def of(cls, array: Array) -> "View":
        return cls(Device("cpu"), array.dtype, array.shape, array.ctypes.data)


class Session:
    def __init__(
        self, graph: Path | bytes, device: Device, options: LoadOptions, custom_ops: Sequence[str] = ()
    ) -> None:
        """`custom_ops` are the paths of shared libraries that add operators."""
        self.device = device
        self._name = graph.name if isinstance(graph, Path) else "a graph"
        providers = _providers(device, options)
        session_options = make_session_options(options)
        tuned = [] if options.tuning_results is None else read_results(Path(options.tuning_results))
        if device.kind == "cuda":
            prepare_cuda()
        try:
            for library in custom_ops:
                session_options.register_custom_ops_library(library)
            with contextlib.redirect_stdout(io.StringIO()):  # it prints there when a provider fails
                self._session = onnxruntime().InferenceSession(graph, session_options, providers, enable_fallback=0)
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load {self._name}: {error}") from error
        keep_after_fork(self._session)
        self._owner = Owner()
        if missing := [name for name, _ in providers if name not in self._session.get_providers()]:
            raise DeviceError(f"{missing[0]} did not start. Run `modelyard doctor` to see what is missing.")
        self.inputs = {port.name: _port(port) for port in self._session.get_inputs()}
        self.outputs = {port.name: _port(port) for port in self._session.get_outputs()}
        for results in tuned:
            self._tune(results, options.tuning_results)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str] | None = None) -> list[Array]:
        self._owner.check()
        try:
            results: list[Array] = self._session.run(outputs, feeds)
        except Exception as error:
            raise ModelError(f"{self._name} failed: {error}") from error
        return results

    def bind(self) -> "Binding":
        self._owner.check()
        return Binding(self._session, self._name)

    def _tune(self, results: TuningResults, origin: str | None) -> None:
        try:
            self._session.set_tuning_results([results], error_on_invalid=True)
        except RuntimeError as error:
            reason = str(error).rpartition("SetTuningResults ")[2]
            warn(f"The tuning results for {results['ep']} in {origin} are unused here, on {self.device}: {reason}")


class Binding:
    """Inputs and outputs that stay bound from one run to the next."""

    def __init__(self, session: Any, name: str) -> None:
        self._session = session
        self._name = name
        self._binding = session.io_binding()

    def input(self, name: str, view: View) -> None:
        self._binding.bind_input(name, *view.device, view.dtype, view.shape, view.address)

    def output(self, name: str, view: View) -> None:
        self._binding.bind_output(name, *view.device, view.dtype, view.shape, view.address)

    def run(self, feeds: Mapping[str, Array]) -> None:
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise ModelError(f"{self._name} failed: {error}") from error


def _providers(device: Device, options: LoadOptions) -> list[tuple[str, dict[str, Any]]]:
    chosen = options.providers or [CUDA_PROVIDER if device.kind == "cuda" else CPU_PROVIDER]
    providers = dict((entry, {}) if isinstance(entry, str) else entry for entry in chosen)
    available = onnxruntime().get_available_providers()
    for name in providers:
        if name not in available:
            raise ConfigError(f"providers: this ONNX Runtime has no {name!r}. {suggest(name, available)}")
    if (CUDA_PROVIDER in providers) != (device.kind == "cuda"):
        raise ConfigError(f"providers {list(providers)} do not go with the device {device}.")
    if device.kind == "cuda":
        tunable = {} if options.tuning_results is None else {"tunable_op_enable": 1}  # or results are loaded in vain
        providers[CUDA_PROVIDER] = {**tunable, **providers[CUDA_PROVIDER], "device_id": device.number}
    return list(providers.items())


def _port(port: Any) -> Port:
    element = port.type.removeprefix("tensor(").removesuffix(")")
    return Port(np.dtype(np.sctypeDict.get("float32" if element == "float" else element, object)), tuple(port.shape))


def make_session_options(options: LoadOptions) -> Any:
    made = onnxruntime().SessionOptions()
    made.intra_op_num_threads = options.threads or default_threads()
    made.log_severity_level = 4  # failures arrive as exceptions, and need not be logged too
    made.enable_mem_pattern = False  # it keeps a plan for every input shape that it has ever seen
    made.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL  # graphs come fused
    entries = dict(_ENTRIES)
    for key, value in options.session_options.items():
        if key.startswith(_ENTRY_PREFIXES):
            entries[key] = str(int(value) if isinstance(value, bool) else value)
        else:
            _set_attribute(made, key, value)
    for key, value in entries.items():
        made.add_session_config_entry(key, value)
    return made


def _set_attribute(made: Any, key: str, value: Any) -> None:
    names = [name for name, member in vars(type(made)).items() if isinstance(member, property)]
    if key not in names:
        raise ConfigError(f"session_options: unknown key {key!r}. {suggest(key, names)}")
    members = getattr(getattr(made, key), "__members__", {})  # an enum's value is given by its name
    try:
        setattr(made, key, members.get(value, value) if isinstance(value, str) else value)
    except TypeError:
        raise ConfigError(
            f"session_options: {key} cannot be {value!r}. {suggest(value, members) * bool(members)}"
        ) from None
