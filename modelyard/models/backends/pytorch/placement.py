"""The load options that torch can honour, and the device and threads that they come to."""

from collections.abc import Mapping
from typing import Any

from modelyard.config import LoadOptions, Precision, check
from modelyard.errors import ConfigError, DeviceError, require
from modelyard.runtime.devices import CPU, Device, parse_device
from modelyard.runtime.resources import default_threads

DTYPES: dict[Precision | None, str] = {"fp32": "float32", "fp16": "float16"}
_HONOURED: dict[str, tuple[Any, ...]] = {"backend": ("torch",), "precision": tuple(DTYPES), "world_size": (1,)}


def import_torch() -> Any:
    return require("torch", extra="torch", purpose="The torch backend")


def torch_options(options: Mapping[str, Any], origin: str = "model", prefix: str = "") -> LoadOptions:
    checked = check(LoadOptions, options, origin=origin, prefix=prefix)
    for key, value in checked.model_dump(exclude_defaults=True).items():
        if key != "threads" and value not in _HONOURED.get(key, ()):
            raise ConfigError(
                f"{origin}: '{prefix}{key}' cannot be {value!r} for a model that runs on torch. "
                "That backend takes only threads, and a precision of fp32 or fp16."
            )
    return checked


def place(device: str | None, threads: int | None) -> Device:
    """Choose among the devices that torch sees. It has one thread count for the whole process, which this sets."""
    torch, asked = import_torch(), parse_device(device)
    chosen = asked or (Device("cuda") if torch.cuda.is_available() else CPU)
    if chosen.kind == "cuda" and chosen.number >= torch.cuda.device_count():
        raise DeviceError(
            f"Cannot use device {device!r}: torch {torch.__version__} sees {torch.cuda.device_count()} GPU(s). "
            "Install a build of torch with CUDA, or use device='cpu'."
        )
    torch.set_num_threads(threads or min(torch.get_num_threads(), default_threads()))
    return chosen
