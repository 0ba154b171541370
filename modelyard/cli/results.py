"""The output of a file run: a line of JSON for each row, and beside it a manifest that says which run it is.

The lines are the only record of progress, so a kill at any moment leaves nothing that could disagree with them.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from modelyard.cli.console import to_json
from modelyard.cli.rows import Row
from modelyard.errors import ConfigError, ModelyardError, PipelineError, StorageError, os_errors_as

FORMAT_VERSION = 1
MANIFEST_SUFFIX = ".run.json"
_START_AFRESH = "Choose another --output, or delete that one to start again."


class ResultsFile:
    """Call `resume`, then `start`, then `append` for each row that is left. Only the last two write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path.with_name(path.name + MANIFEST_SUFFIX)
        self.written = 0
        self.failed = 0
        self.first_failure: str | None = None
        self._size = 0  # of the whole lines

    def locked(self) -> AbstractContextManager[Any]:
        """Keep other runs out. The system frees the lock when its holder dies."""
        with self._plain_errors():
            if self.path.exists() and not self.path.is_file():
                raise ConfigError(f"--output must be a regular file, and {self.path} is not.")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                return FileLock(self.path.with_name(f".{self.path.name}.lock")).acquire(blocking=False)
            except Timeout:
                raise StorageError(f"Another run is writing {self.path}. Wait for it, or stop it.") from None

    def resume(self, rows: Iterator[Row], source: Mapping[str, Any]) -> None:
        """Count the lines that an earlier run wrote, making sure that they answer the first of `rows`."""
        with self._plain_errors():
            if not self.path.exists() or not self.path.stat().st_size:
                return
            self._require_same("input", source)
            with self.path.open("rb") as file:
                for line in file:
                    row = next(rows, None)
                    if row is None or not self._accept(line, row):
                        raise ConfigError(
                            f"Line {self.written + 1} of {self.path} is not what this run wrote. {_START_AFRESH}"
                        )

    def start(self, source: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Write the manifest of a new run, or check that of an earlier one. Drop a line that a kill tore."""
        with self._plain_errors():
            if self.written:
                self._require_same("config", config)
            with self.path.open("ab") as file:
                file.truncate(self._size)  # first: an empty output needs no manifest, so a torn one does no harm
            if not self.written:
                manifest = {"format_version": FORMAT_VERSION, "input": source, "config": config}
                with self.manifest.open("w", encoding="utf-8") as text:
                    print(to_json(manifest), file=text, flush=True)
                    os.fsync(text.fileno())

    def append(self, row: Row, outcome: object) -> None:
        """Record a row's result, or the ModelyardError that took its place."""
        head = {"index": self.written, "line": row.line, "input": row.value}
        if isinstance(outcome, ModelyardError):
            outcome.index = None  # it counts from the start of a call, not of the file
            record = head | {"error": str(outcome)}
        else:
            record = head | {"result": outcome}
        try:
            line = to_json(record)
        except PipelineError as error:
            record = head | {"error": str(error)}
            line = to_json(record)
        with self._plain_errors(), self.path.open("ab") as file:
            file.write(f"{line}\n".encode())
        self._count(record)

    def _count(self, record: Mapping[str, Any]) -> None:
        self.written += 1
        if "error" in record:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"

    def _accept(self, line: bytes, row: Row) -> bool:
        if not line.endswith(b"\n"):
            # A kill tears the last line, and a power cut may pad it with zeros.
            opening = b'{"index":%d,' % self.written
            return opening.startswith(line.rstrip(b"\0")[: len(opening)])
        try:
            record = json.loads(line)
            stored = record["index"], record["line"], record["input"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        if to_json(stored) != to_json((self.written, row.line, row.value)):
            return False
        self._count(record)
        self._size += len(line)
        return True

    def _require_same(self, section: str, current: Mapping[str, Any]) -> None:
        try:
            manifest = json.loads(self.manifest.read_bytes())
            version = manifest["format_version"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise ConfigError(
                f"{self.path} exists, and no {self.manifest.name} says that modelyard wrote it. {_START_AFRESH}"
            ) from None
        if version != FORMAT_VERSION:
            raise ConfigError(f"{self.path} has format {version}, from a newer modelyard. Upgrade to resume it.")
        if changes := list(_changes(section, manifest.get(section), json.loads(to_json(current)))):
            raise ConfigError(f"{self.path} comes from a different run: {'; '.join(changes)}. {_START_AFRESH}")

    def _plain_errors(self) -> AbstractContextManager[None]:
        return os_errors_as(StorageError, f"Cannot write {self.path}", "Once that is fixed, the same command resumes.")


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from _changes(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield f"{path} was {to_json(old)} and is now {to_json(new)}"
