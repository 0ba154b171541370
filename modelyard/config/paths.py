"""Makes the paths in a config's `model` section absolute."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def anchored_model(section: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The section, with its relative paths starting at `folder`."""
    anchored = dict(section)
    for key, value in section.items():
        if key == "draft_model" and isinstance(value, Mapping):
            anchored[key] = anchored_model(value, folder)
        elif isinstance(value, str | os.PathLike) and _is_path(key, value, folder):
            anchored[key] = anchored_path(value, folder)
    return anchored


def anchored_path(path: str | os.PathLike[str], folder: Path) -> str:
    return str((folder / os.path.expanduser(path)).absolute())  # noqa: PTH111  (Path's can raise)


def _is_path(key: str, value: str | os.PathLike[str], folder: Path) -> bool:
    """What could be a hub id is one, unless such a folder exists. One in the working directory must not be opened."""
    if key not in ("source", "draft_model"):
        return key == "tuning_results"
    if not isinstance(value, str):
        return True
    if not value or "://" in value:
        return False
    exists = any(map(os.path.exists, (str(folder / value), value)))
    return exists or value.startswith(".") or value.count("/") > 1 or value.lower().endswith(".onnx")
