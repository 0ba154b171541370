"""What a `DistributedPipeline` has in the place of a model: the files that its ranks load, and their options."""

import os
from collections.abc import Mapping
from typing import Any

from modelyard.config import FolderConfig, LoadOptions, check
from modelyard.models.backends.ranks.split_model import folder_world_size
from modelyard.models.base import Model
from modelyard.models.source import Source
from modelyard.registry import MODELS

RANKS = "ranks"  # its group in MODELS, which is no task's: the pipeline may serve any
_OURS = ("world_size", "threads")


@MODELS.register_module(RANKS, module_name="rank-folder")
class RankFolder(Model):
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)  # the pipeline places the ranks
        ours = _ours(options, "model")
        self.world_size, self.threads = ours.world_size or folder_world_size(self.repository), ours.threads
        section = {**FolderConfig.read(self.repository.folder).model, **options}
        self.rank_options = {key: value for key, value in section.items() if key not in (*_OURS, "type", "model_dir")}

    @classmethod
    def stands_in(cls, source: Source, named: type | None) -> bool:
        return True

    @classmethod
    def check_options(cls, options: Mapping[str, Any], origin: str, prefix: str) -> None:
        _ours(options, origin, prefix)


def _ours(options: Mapping[str, Any], origin: str, prefix: str = "") -> LoadOptions:
    return check(LoadOptions, {key: options[key] for key in _OURS if key in options}, origin=origin, prefix=prefix)
