"""The base of pipelines whose model runs in several processes."""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from modelyard.config import FolderConfig, LoadOptions, check
from modelyard.errors import ConfigError, suggest
from modelyard.models.backends.ranks.group import CALL_SECONDS, Ranks
from modelyard.models.base import Model
from modelyard.models.source import folder_world_size
from modelyard.pipelines.base import Pipeline
from modelyard.registry import known_keys

_OURS = ("world_size", "threads")


class RankFolder(Model):
    """What a `DistributedPipeline` has in the place of a model: the files that its ranks load, and their options."""

    backend_kind = "ranks"

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)  # the pipeline places the ranks
        ours = self._load_options(options)
        self.world_size, self.threads = ours.world_size or folder_world_size(self.repository), ours.threads
        section = {**FolderConfig.read(self.repository.folder).model, **options}
        self.rank_options = {key: value for key, value in section.items() if key not in (*_OURS, "type", "model_dir")}

    @classmethod
    def _load_options(cls, options: Mapping[str, Any], origin: str = "model", prefix: str = "") -> LoadOptions:
        ours = {key: options[key] for key in _OURS if key in options}
        return check(LoadOptions, ours, origin=origin, prefix=prefix)


class DistributedPipeline(Pipeline):
    """Runs `forward` in one process for each rank. `preprocess` and `postprocess` stay in the caller's.

    A subclass writes the class methods `_instantiate_one`, `_forward_one` and, to stream, `_stream_one`. It must be
    importable. They run in every rank, with torch.distributed's default group ready, `cls.device` and `cls.world_size`
    set, and gradients off.
    """

    forced_model_class = RankFolder

    world_size: int = 1
    """The number of ranks, where neither the caller nor the model's folder gives one."""

    rank_timeout: ClassVar[float] = CALL_SECONDS
    """How many seconds a call, or a stream's next chunk, may take before a rank counts as hung."""

    @known_keys
    def __init__(
        self,
        model: Any = None,
        preprocessor: Any = None,
        device: str | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        cls, home = type(self), _home_of(type(self))
        if missing := [hook for hook in ("_instantiate_one", "_forward_one") if not cls._defines(hook)]:
            raise ConfigError(f"{cls.__name__} must define the class method {missing[0]}.")
        if not isinstance(model, str | os.PathLike | RankFolder | None):
            raise ConfigError(f"{cls.__name__} loads its model in each rank. Give it a folder or a hub id.")
        world_size = check(LoadOptions, {"world_size": world_size}, origin=cls.__name__).world_size
        described = "_made_from" in vars(self)  # by the builder
        super().__init__(model, preprocessor, "cpu", **options)
        if not described:
            self._made_from.config["device"] = device or "auto"
            self._made_from.config["pipeline"] |= {"world_size": world_size} if world_size else {}

        folder: RankFolder | None = self.model
        self.model_dir = folder.model_dir if folder else None
        self.world_size = world_size or (folder and folder.world_size) or cls.world_size
        self._streams = itertools.count()
        self.ranks = Ranks(
            functools.partial(_hooks, cls, self.model_dir, cls._rank_options(folder) if folder else {}),
            self.world_size,
            device=device,
            threads=folder.threads if folder else None,
            timeout=self.rank_timeout,
            paths=[home],
        )
        self.device = self.ranks.device

    # Hooks that run in the ranks

    @classmethod
    def _instantiate_one(cls, rank: int, model_dir: str, **options: Any) -> None:
        """Load this rank's share, and keep it on the class. `options` are the keys of the config's `model` section."""
        raise NotImplementedError

    @classmethod
    def _forward_one(cls, inputs: dict[str, Any]) -> Any:
        """`inputs["inputs"]` is an item or a batch, as tensors on the device. `inputs["forward_params"]` has options.

        Rank 0's result goes to `postprocess`, with its tensors as arrays.
        """
        raise NotImplementedError

    @classmethod
    def _stream_one(cls, inputs: dict[str, Any]) -> Iterator[Any]:
        """Yield outputs as they come, equally often in every rank."""
        raise NotImplementedError

    # The machinery

    def forward(self, inputs: Any, *args: Any, **options: Any) -> Any:
        return self.ranks.call("forward", {"inputs": inputs, "forward_params": options})[0]

    def stream(self, inputs: Any, *args: Any, **options: Any) -> Iterable[Any]:
        if not self._defines("_stream_one"):
            yield self._run_one(inputs, options)
            return
        stream = next(self._streams)
        try:
            self.ranks.call("open_stream", stream, {"inputs": inputs, "forward_params": options})
            while outputs := self.ranks.call("advance_stream", stream)[0]:
                yield outputs[0]
        finally:
            self.ranks.post("close_stream", stream)

    def close(self) -> None:
        super().close()
        self.ranks.close()

    @classmethod
    def _defines(cls, hook: str) -> bool:
        return inspect.getattr_static(cls, hook) is not inspect.getattr_static(DistributedPipeline, hook)

    @classmethod
    def _rank_options(cls, folder: RankFolder) -> Mapping[str, Any]:
        """A hook without `**options` gets the keys that it names. Only the folder's others may be passed over."""
        parameters = list(inspect.signature(cls._instantiate_one).parameters.values())[2:]
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return folder.rank_options
        names = [parameter.name for parameter in parameters]
        if unknown := sorted(folder.rank_options.keys() & folder.options.keys() - set(names)):
            raise ConfigError(f"{cls.__name__} has no use for 'model.{unknown[0]}'. {suggest(unknown[0], names)}")
        return {key: value for key, value in folder.rank_options.items() if key in names}


def _home_of(cls: type) -> str:
    """The folder that a class is imported from. A config's `imports` may have found it outside `sys.path`."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__ or file is None:
        raise ConfigError(
            f"Each rank imports {cls.__name__}, so it cannot be defined in a script, a notebook or a function. "
            "Move it to the top level of a module, and import it from there."
        )
    return str(Path(file).parents[cls.__module__.count(".") + (Path(file).stem == "__init__")])


def _hooks(*arguments: Any) -> Any:
    from modelyard.models.backends.ranks.hooks import Hooks

    return Hooks(*arguments)
