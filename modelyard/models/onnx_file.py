"""Models that someone else exported: an ONNX file, run as it is."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from modelyard import gpu_check
from modelyard.config import LoadOptions, check
from modelyard.errors import ConfigError, ModelError, require
from modelyard.hub import Repository
from modelyard.hub.onnx_files import check_data_files, read_outline
from modelyard.models.base import Model
from modelyard.models.choice import ONNX_TYPE
from modelyard.models.source import CONFIG_NAME, find_graph
from modelyard.registry import MODELS, known_keys
from modelyard.runtime.devices import CPU, choose_device, wants_cuda
from modelyard.runtime.session import Session
from modelyard.runtime.signature import Signature
from modelyard.tasks import Tasks

_EXTENSION_DOMAINS = {"ai.onnx.contrib", "com.microsoft.extensions"}
_APPLICABLE = {"threads", "providers", "session_options", "tuning_results"}


@MODELS.register_module(Tasks.onnx_base, module_name=ONNX_TYPE)
@MODELS.register_module(Tasks.onnx_base, module_name=Tasks.onnx_base)
class OnnxModel(Model):
    """One ONNX file. Called with a mapping of input name to array, it gives a mapping of output name to array.

    To run such files for another task, register a subclass under that task and the name "onnx". A pipeline that is
    registered under the same two names is then chosen with it.
    """

    backend_kind = "file"
    described_as = "a model: an .onnx file, or a folder or hub repository that holds one"

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)
        checked = self._load_options(options)
        self.path = self.repository.folder / find_graph(self.repository)
        self.outline = read_outline(self.path)
        check_data_files(self.path, self.outline.data_files)
        placed = choose_device(device, auto_gpu=wants_cuda(checked.providers))
        try:
            gpu_check.require(placed, [self.path])
        except gpu_check.UnfitGpuError as error:
            error.raise_unless_auto(device)
            placed = CPU
        self.device = str(placed)
        optimised = {"graph_optimization_level": "ORT_ENABLE_ALL", **checked.session_options}
        self._session: Session | None = Session(
            self.path, placed, checked.model_copy(update={"session_options": optimised}), self.custom_op_libraries()
        )
        self.signature = Signature(self.path.name, self.outline)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.outline.metadata)

    @property
    def session(self) -> Session:
        if self._session is None:
            raise ModelError(f"{self.path.name} is closed.")
        return self._session

    def custom_op_libraries(self) -> list[str]:
        """Shared libraries with operators that ONNX Runtime lacks: by default, onnxruntime-extensions if it is used."""
        if _EXTENSION_DOMAINS.isdisjoint(domain for domain, _ in self.outline.operators):
            return []
        return [require("onnxruntime_extensions", extra="single-file", purpose=self.path.name).get_library_path()]

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        """What goes with the graph and its weights."""
        return [] if repository.graph else [CONFIG_NAME]

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        graph = find_graph(repository)
        data = [
            posixpath.join(posixpath.dirname(graph), name)
            for name in read_outline(repository.folder / graph).data_files
        ]
        names = [graph, *data, *cls.side_files(repository)]
        repository.notice(names)
        return names

    @classmethod
    def _load_options(cls, options: Mapping[str, Any], origin: str = "model", prefix: str = "") -> LoadOptions:
        checked = check(LoadOptions, options, origin=origin, prefix=prefix)
        for key, value in checked.model_dump(exclude_defaults=True, exclude=_APPLICABLE).items():
            if (key, value) not in (("backend", "onnx"), ("world_size", 1)):
                raise ConfigError(
                    f"{origin}: an ONNX file runs as it is, so '{prefix}{key}' cannot apply. Leave it out."
                )
        return checked

    def forward(self, inputs: Any) -> Any:
        return self.run(self.signature.feeds(inputs))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run on inputs that `signature.feeds` has checked."""
        return dict(zip(self.signature.outputs, self.session.run(feeds), strict=False))

    def export(self, folder: Path, **options: Any) -> dict[str, Any]:
        raise ModelError(f"{self.path.name} is an ONNX graph already. save_pretrained copies it, with its weights.")

    def close(self) -> None:
        self._session = None
