"""What a `DistributedPipeline` has in the place of a model: the files that its ranks load, and their options."""

import os
from collections.abc import Mapping
from typing import Any

from modelyard.config import FolderConfig, LoadOptions, check
from modelyard.models.base import Model
from modelyard.models.source import folder_world_size
from modelyard.registry import known_keys

_OURS = ("world_size", "threads")


class RankFolder(Model):
    backend = "ranks"

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)  # the pipeline places the ranks
        ours = _ours(options, "model")
        self.world_size, self.threads = ours.world_size or folder_world_size(self.repository), ours.threads
        section = {**FolderConfig.read(self.repository.folder).model, **options}
        self.rank_options = {key: value for key, value in section.items() if key not in (*_OURS, "type", "model_dir")}

    @classmethod
    def check_options(cls, options: Mapping[str, Any], origin: str, prefix: str) -> None:
        _ours(options, origin, prefix)


def _ours(options: Mapping[str, Any], origin: str, prefix: str = "") -> LoadOptions:
    return check(LoadOptions, {key: options[key] for key in _OURS if key in options}, origin=origin, prefix=prefix)
