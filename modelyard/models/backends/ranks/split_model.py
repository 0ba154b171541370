"""A model of GPT-2's shape, split over ranks. It is chosen in the place of the graph when `world_size` is above 1."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from modelyard.config import FolderConfig, LoadOptions, check
from modelyard.errors import ConfigError, ModelError
from modelyard.generation.decoder import Logits
from modelyard.hub import LocalFolder, Repository
from modelyard.models.backends.onnx.graph_model import GraphModel
from modelyard.models.backends.ranks.group import Ranks
from modelyard.models.backends.ranks.rank_decoder import RankDecoder
from modelyard.models.protocols import Generator
from modelyard.models.source import folder_world_size
from modelyard.registry import known_keys

_HONOURED: dict[str, tuple[str, ...]] = {"precision": ("fp32", "fp16"), "backend": ("torch",)}


class SplitModel(Generator):
    """A subclass names its `architecture`, and is registered under that one's name with `-split` added."""

    backend_kind = "ranks"
    architecture: ClassVar[type[GraphModel]]

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)
        checked, folder = self._load_options(options), self.repository.folder
        if FolderConfig.read(folder).export:
            raise ConfigError(f"{folder} is an export, which runs in one process. Split the source model instead.")
        self.checkpoint_config = self.architecture.read_config(self.repository)
        self.settings = self.architecture.settings_of(self.checkpoint_config, folder)
        self.world_size = size = checked.world_size or folder_world_size(self.repository) or 1
        if (heads := self.settings.n_head) % size:
            sizes = ", ".join(str(each) for each in range(1, heads + 1) if heads % each == 0)
            raise ConfigError(f"world_size={size} does not divide the model's {heads} heads. Choose from: {sizes}.")

        make = functools.partial(_load_share, self.architecture, folder, self.settings, checked.precision)
        self.ranks = Ranks(make, self.world_size, device=device, threads=checked.threads)
        self.device, self.precision = self.ranks.device, _precision(checked.precision, self.ranks.device)
        self.vocabulary_size = self.ranks.call("vocabulary_size")[0]
        self.start_engine()

    @property
    def max_positions(self) -> int:
        return int(self.settings.n_positions)

    def new_decoder(self) -> RankDecoder:
        return RankDecoder(self.ranks)

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        return cls.architecture.files(repository)

    @classmethod
    def _load_options(cls, options: Mapping[str, Any], origin: str = "model", prefix: str = "") -> LoadOptions:
        checked = check(LoadOptions, options, origin=origin, prefix=prefix)
        for key, value in checked.model_dump(exclude_defaults=True, exclude={"world_size", "threads"}).items():
            if value not in _HONOURED.get(key, ()):
                raise ConfigError(
                    f"{origin}: '{prefix}{key}' is {value!r}, but ranks run on torch, in fp32 or fp16 and with no "
                    "draft model. Drop it, or pass world_size=1."
                )
        return checked

    def batch_logits(
        self, rows: Sequence[Sequence[int]], sources: Sequence[Any], step: int | None = None
    ) -> list[Logits]:
        """The ranks have one cache, which is the engine's. So each row is scored by itself, and whole."""
        self._check_rows(rows)
        return [np.hstack(self.ranks.call("score", list(row))) for row in rows]

    def export(self, folder: Path, **options: Any) -> dict[str, Any]:
        raise ModelError("A model that is split over ranks has no ONNX graph. Export it with world_size=1.")

    def close(self) -> None:
        self.ranks.close()  # first, since the engine waits for its step, and a rank may be hung in that
        super().close()


def _precision(asked: str | None, device: str) -> str:
    return asked or ("fp32" if device == "cpu" else "fp16")


def _load_share(architecture: type[GraphModel], folder: Path, settings: Any, precision: str | None, device: str) -> Any:
    """Runs in each rank."""
    from modelyard.models.backends.ranks.gpt import ShardedGPT

    weights = architecture.open_weights(LocalFolder(folder), settings)
    share = ShardedGPT(weights, settings, device, _precision(precision, device))
    weights.check_all_read(architecture.__name__, architecture.unused_weights)
    return share
