"""The base of a third party's own torch model."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from modelyard.config import LoadOptions
from modelyard.errors import require
from modelyard.models.backends.pytorch.placement import DTYPES, place, torch_options
from modelyard.models.base import Model
from modelyard.registry import known_keys
from modelyard.runtime.process import Owner

torch: Any = require("torch", extra="torch", purpose="TorchModel")


class TorchModel(Model, torch.nn.Module):  # type: ignore[misc]
    """A `Model` that is also a `torch.nn.Module`. Make its layers in the constructor, and write `forward`.

    It is moved to its device and put in evaluation mode for you. A pipeline's `forward` and `stream` then get tensors
    on that device and run without gradients, while its other hooks see NumPy arrays.
    """

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        torch.nn.Module.__init__(self)
        super().__init__(model_dir, device="cpu", **options)
        loading = torch_options({key: value for key, value in options.items() if key in LoadOptions.model_fields})
        self.device = str(place(device, loading.threads))
        self._float_type = getattr(torch, DTYPES[loading.precision]) if loading.precision else None
        self._process = Owner()

    @classmethod
    def check_options(cls, options: Mapping[str, Any], origin: str, prefix: str) -> None:
        if cls.__init__ is TorchModel.__init__:
            torch_options(options, origin, prefix)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return torch.nn.Module.__call__(self, *inputs, **options)

    def prepare(self) -> None:
        self.to(self.device, self._float_type).eval()

    def run_hook(self, hook: Callable[..., Any], inputs: Any, /, **options: Any) -> Any:
        self._process.check()
        with torch.no_grad():
            outputs = hook(_convert(inputs, self._to_tensor), **options)
        return _stream(outputs) if isinstance(outputs, Iterator) else _convert(outputs, to_array)

    def _to_tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = torch.from_numpy(value.copy())  # it may be the caller's own, read-only, or strided backwards
        if not torch.is_tensor(value):
            return value
        return value.to(self.device, self._float_type if value.is_floating_point() else None)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _stream(outputs: Iterator[Any]) -> Generator[Any]:
    """Gradients are off while the hook runs, and not while its reader does."""
    with contextlib.closing(outputs) if isinstance(outputs, Generator) else contextlib.nullcontext():
        for output in outputs:
            yield _convert(output, to_array)


def to_array(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _convert(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _convert(part, leaf) for key, part in value.items()}
    if isinstance(value, list):
        return [_convert(part, leaf) for part in value]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_convert(part, leaf) for part in value)
    return leaf(value)
