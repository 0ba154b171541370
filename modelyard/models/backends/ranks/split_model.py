"""GPT-2 and GPT-3 split over ranks. These classes stand in for the graphs when `world_size` is above 1."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from modelyard.config import FolderConfig, LoadOptions, check
from modelyard.config.folder import FILE_NAME
from modelyard.errors import ConfigError, InputError, ModelError
from modelyard.files import read_settings
from modelyard.generation import Engine, GenerationOptions
from modelyard.generation.decoder import Logits
from modelyard.hub import LocalFolder, Repository
from modelyard.models.architectures.gpt2 import GPT2, GPT2Settings
from modelyard.models.architectures.gpt3 import GPT3, megatron_section
from modelyard.models.backends.onnx.graph_generator import GENERATION_CONFIG_NAME
from modelyard.models.backends.ranks.group import Ranks
from modelyard.models.backends.ranks.rank_decoder import RankDecoder
from modelyard.models.base import Model
from modelyard.models.source import CONFIG_NAME, Source
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

_HONOURED: dict[str, tuple[str, ...]] = {"precision": ("fp32", "fp16"), "backend": ("torch",)}


@MODELS.register_module(Tasks.text_generation, module_name="gpt2-split")
class SplitGPT2(Model):
    architecture: ClassVar[type[GPT2]] = GPT2

    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)
        checked, folder = _checked(options, "model"), self.repository.folder
        if FolderConfig.read(folder).export:
            raise ConfigError(f"{folder} is an export, which runs in one process. Split the source model instead.")
        self.checkpoint_config = self.architecture.read_config(self.repository)
        self.settings: GPT2Settings = self.architecture.settings_of(self.checkpoint_config, folder)
        self.max_positions = self.settings.n_positions
        self.world_size = _dividing(checked.world_size or folder_world_size(self.repository) or 1, self.settings.n_head)

        own = read_settings(folder / GENERATION_CONFIG_NAME, optional=True)
        self.generation_config = own or self.checkpoint_config
        origin = folder / (GENERATION_CONFIG_NAME if own else CONFIG_NAME)
        self.generation_defaults = GenerationOptions.of_checkpoint(self.generation_config, str(origin))

        make = functools.partial(_load_share, self.architecture, folder, self.settings, checked.precision)
        self.ranks = Ranks(make, self.world_size, device=device, threads=checked.threads)
        self.device, self.precision = self.ranks.device, _precision(checked.precision, self.ranks.device)
        self.vocabulary_size: int = self.ranks.call("vocabulary_size")[0]
        self.engine = Engine(RankDecoder(self.ranks))

    @classmethod
    def stands_in(cls, source: Source, named: type | None) -> bool:
        if named is not cls.architecture:
            return False
        return (source.options.get("world_size") or folder_world_size(source.repository)) not in (None, 1)

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        return cls.architecture.files(repository)

    @classmethod
    def check_options(cls, options: Mapping[str, Any], origin: str, prefix: str) -> None:
        _checked(options, origin, prefix)

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token of one sequence: [tokens, vocabulary]."""
        if not 0 < len(token_ids) <= self.max_positions or not all(0 <= id < self.vocabulary_size for id in token_ids):
            raise InputError(
                f"The model takes 1 to {self.max_positions:,} tokens, each below {self.vocabulary_size:,}."
            )
        return np.hstack(self.ranks.call("score", list(token_ids)))

    def export(self, folder: Path, **options: Any) -> dict[str, Any]:
        raise ModelError("A model that is split over ranks has no ONNX graph. Export it with world_size=1.")

    def close(self) -> None:
        self.ranks.close()  # first, since the engine waits for its step, and a rank may be hung in that
        self.engine.close()


@MODELS.register_module(Tasks.text_generation, module_name="gpt3-split")
class SplitGPT3(SplitGPT2):
    architecture = GPT3


def folder_world_size(repository: Repository) -> int | None:
    """What a folder's `configuration.json` asks for, where ModelScope looks for it."""
    model = read_settings(repository.folder / FILE_NAME, optional=True).get("model") or {}
    size = megatron_section(repository).get("world_size") or model.get("world_size")
    origin = str(repository.folder / FILE_NAME)
    return check(LoadOptions, {"world_size": size}, origin=origin, error=ModelError).world_size


def _checked(options: Mapping[str, Any], origin: str, prefix: str = "") -> LoadOptions:
    checked = check(LoadOptions, options, origin=origin, prefix=prefix)
    for key, value in checked.model_dump(exclude_defaults=True, exclude={"world_size", "threads"}).items():
        if value not in _HONOURED.get(key, ()):
            raise ConfigError(
                f"{origin}: '{prefix}{key}' is {value!r}, but ranks run on torch, in fp32 or fp16 and with no draft "
                "model. Drop it, or pass world_size=1."
            )
    return checked


def _dividing(world_size: int, heads: int) -> int:
    if heads % world_size:
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise ConfigError(f"world_size={world_size} does not divide the model's {heads} heads. Choose from: {sizes}.")
    return world_size


def _precision(asked: str | None, device: str) -> str:
    return asked or ("fp32" if device == "cpu" else "fp16")


def _load_share(architecture: type[GPT2], folder: Path, settings: Any, precision: str | None, device: str) -> Any:
    """Runs in each rank."""
    from modelyard.models.backends.ranks.gpt import ShardedGPT

    weights = architecture.open_weights(LocalFolder(folder), settings)
    share = ShardedGPT(weights, settings, device, _precision(precision, device))
    weights.check_all_read(architecture.__name__, architecture.unused_weights)
    return share
