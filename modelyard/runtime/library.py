"""The only import of ONNX Runtime, and what is known of its installation."""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

from modelyard.errors import DeviceError

WHEELS = ("onnxruntime", "onnxruntime-gpu")
_REPAIR = (
    "Repair it with:\n"
    "  pip uninstall -y onnxruntime onnxruntime-gpu\n"
    "  pip install onnxruntime-gpu  # or onnxruntime, on macOS and on ARM"
)


@functools.cache
def onnxruntime() -> Any:
    """The `onnxruntime` module, with telemetry off unless the user has set the variable."""
    telemetry_off = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    try:
        import onnxruntime
        from onnxruntime import disable_telemetry_events  # absent from what uninstalling one of two wheels leaves
    except ImportError as error:
        raise DeviceError(f"ONNX Runtime does not load: {error}.\n{wheel_conflict() or _REPAIR}") from error

    if telemetry_off:
        disable_telemetry_events()  # the variable comes too late if the program imported it first
    return onnxruntime


def installed_wheels(names: Iterable[str] = WHEELS) -> dict[str, str]:
    """The version of each that is installed."""
    from importlib import metadata

    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def wheel_conflict() -> str | None:
    """How to repair an install that has both wheels, or None if it does not."""
    if len(installed_wheels()) < len(WHEELS):
        return None
    return f"Both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other's files. {_REPAIR}"
