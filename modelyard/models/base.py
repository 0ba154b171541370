"""The base of every model."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from modelyard.errors import ModelError
from modelyard.hub import LocalFolder, Repository
from modelyard.models.lookup import plan_model
from modelyard.runtime.devices import choose_device


class Model:
    """Something loaded from a folder, that a pipeline's `forward` calls.

    Register a subclass in `MODELS`, under its task and the name that a config's `model.type` gives. Its constructor
    receives the folder and the other keys of that section.
    """

    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        self.model_dir = str(model_dir)
        self.device = str(choose_device(device, auto_gpu=False))
        self.options = options
        # from_pretrained replaces these with where the folder came from, and with what was asked for.
        self.repository: Repository = LocalFolder(Path(model_dir))
        self.config: dict[str, Any] = {"source": self.repository.source, **options}

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, task: str | None = None, device: str | None = None, **options: Any
    ) -> Self:
        """Load a hub id or a folder. `options` are the keys of a config's `model` section, such as `precision`.

        Called on a registered class, it loads that class. Otherwise the folder's files and `task` choose one.
        """
        model: Self = plan_model({**options, "source": name_or_path}, task, base=cls).load(device)
        return model

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        """Which of a repository's files to download and to save. Override it to take fewer than all."""
        return repository.files

    @classmethod
    def check_options(cls, options: Mapping[str, Any], origin: str, prefix: str) -> None:
        """Refuse options that the constructor would, before anything is downloaded."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise ModelError(f"{type(self).__name__} has no forward method. Run it through a pipeline.")

    def export(self, folder: Path, **options: Any) -> dict[str, Any]:
        """Write ONNX graphs, and the files that go with them. Returns the device and precision that they are for."""
        raise ModelError(f"{type(self).__name__} has no ONNX graph to export. Use save_pretrained.")

    def close(self) -> None:
        """Free what the model holds."""
