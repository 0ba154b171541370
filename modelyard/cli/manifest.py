"""The file beside a run's output that says which run it is."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modelyard.cli.console import to_json
from modelyard.errors import ConfigError

FORMAT_VERSION = 1
START_AFRESH = "Choose another --output, or delete that one to start again."


class Manifest:
    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.run.json")
        self._output = output

    def write(self, source: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        with self.path.open("w", encoding="utf-8") as file:
            print(to_json({"format_version": FORMAT_VERSION, "input": source, "config": config}), file=file, flush=True)
            os.fsync(file.fileno())

    def read(self, section: str) -> dict[str, Any]:
        try:
            manifest = json.loads(self.path.read_bytes())
            version = manifest["format_version"]
            if version == FORMAT_VERSION:
                return {**manifest[section]}
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise ConfigError(
                f"{self._output} exists, and no {self.path.name} says that modelyard wrote it. {START_AFRESH}"
            ) from None
        raise ConfigError(f"{self._output} has format {version}, from a newer modelyard. Upgrade to resume it.")

    def require_same(self, section: str, current: Mapping[str, Any]) -> None:
        if changes := list(_changes(section, self.read(section), json.loads(to_json(current)))):
            raise ConfigError(f"{self._output} comes from a different run: {'; '.join(changes)}. {START_AFRESH}")


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from _changes(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield f"{path} was {to_json(old)} and is now {to_json(new)}"
