"""Runs a `DistributedPipeline`'s class methods in a rank. Only ranks import this."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from modelyard.errors import ModelError
from modelyard.models.backends.pytorch.module import to_array


class Hooks:
    """Arrays become tensors on the way in, and tensors become arrays on the way out. Only rank 0's results are sent."""

    def __init__(self, cls: Any, model_dir: str | None, options: Mapping[str, Any], device: str) -> None:
        self._cls, self._device = cls, device
        self._streams: dict[int, Generator[Any]] = {}
        cls.device, cls.world_size = device, dist.get_world_size()
        cls._instantiate_one(dist.get_rank(), model_dir, **options)

    def forward(self, inputs: Any) -> Any:
        return _outgoing(self._cls._forward_one(self._incoming(inputs)))

    def open_stream(self, stream: int, inputs: Any) -> None:
        self._streams[stream] = (outputs for outputs in self._cls._stream_one(self._incoming(inputs)))

    def advance_stream(self, stream: int) -> list[Any]:
        """The next outputs in a list, which is empty at the end."""
        if stream not in self._streams:
            raise ModelError("The ranks were restarted while this stream was under way. Start it again.")
        for outputs in self._streams[stream]:
            return [_outgoing(outputs)]
        return []

    def close_stream(self, stream: int) -> None:
        if stream in self._streams:
            self._streams.pop(stream).close()

    def _incoming(self, inputs: Any) -> Any:
        def tensor(array: Any) -> Any:
            return torch.from_numpy(array.copy()).to(self._device) if array.dtype.kind in "biufc" else array

        return {**inputs, "inputs": tree_map_only(np.ndarray, tensor, inputs["inputs"])}


def _outgoing(outputs: Any) -> Any:

    return None if dist.get_rank() else tree_map_only(torch.Tensor, to_array, outputs)
