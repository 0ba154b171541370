"""The output of a file run: a line of JSON for each row, in order.

The lines are the only record of progress, so a kill at any moment leaves nothing that could disagree with them. A row
that runs again gets its new line in a journal, which `settle` merges into the output in one step.
"""

import json
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from modelyard.cli.console import to_json
from modelyard.cli.lines import Row
from modelyard.cli.manifest import START_AFRESH, Manifest
from modelyard.errors import ConfigError, ModelyardError, PipelineError, StorageError, os_errors_as
from modelyard.files import staged_file

Record = dict[str, Any]

RETRY = "retry"  # the key that marks an error as not final


@dataclass
class Tally:
    """What the output holds."""

    rows: int = 0
    size: int = 0  # in bytes, of the whole lines
    failed: int = 0
    to_retry: int = 0  # of those that failed
    first_failure: str | None = None

    def add(self, record: Record, line: bytes) -> None:
        self.rows += 1
        self.size += len(line)
        if "error" in record:
            self.failed += 1
            self.to_retry += RETRY in record
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"


class ResultsFile:
    """Call `resume`, which only reads, then `start`, and then `put` for each row that runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest(path)
        self.tally = Tally()
        self._journal = path.with_name(f".{path.name}.retried")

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

    def earlier_input(self) -> dict[str, Any] | None:
        """How an earlier run read its input, if one wrote anything."""
        with self._plain_errors():
            return self.manifest.read("input") if self.path.exists() and self.path.stat().st_size else None

    def resume(self, rows: Iterable[Row], source: Mapping[str, Any]) -> None:
        """Count the lines that an earlier run wrote, making sure that they answer the first of `rows`."""
        if self.earlier_input() is None:
            return
        rows = iter(rows)
        with self._plain_errors(), self.path.open("rb") as file:
            self.manifest.require_same("input", source)
            for line in file:
                row = next(rows, None)
                if row is None or not self._accept(line, row):
                    raise ConfigError(
                        f"Line {self.tally.rows + 1} of {self.path} is not what this run wrote. {START_AFRESH}"
                    )

    def start(self, source: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Write the manifest of a new run, or check that of an earlier one. Tidy what a kill left."""
        with self._plain_errors():
            if self.tally.rows:
                self.manifest.require_same("config", config)
                with self._opened(torn=True) as file:
                    file.truncate(self.tally.size)
            else:
                self.path.write_bytes(b"")  # first: an empty output needs no manifest, so a torn one does no harm
                self._journal.unlink(missing_ok=True)
                self.manifest.write(source, config)
        self.settle()

    def records(self) -> Iterator[Record]:
        with self._opened() as file:
            yield from map(json.loads, file)

    def put(self, index: int, row: Row, outcome: object, *, final: bool) -> None:
        """Record a row's result, or the ModelyardError that took its place. Between two `settle`s, indices rise."""
        record, line = _record_of(index, row, outcome, final=final)
        with self._opened() as file:
            if index < self.tally.rows:
                with self._journal.open("ab") as journal:
                    journal.write(line)
            else:
                file.seek(0, os.SEEK_END)
                file.write(line)
                self.tally.add(record, line)

    def settle(self) -> None:
        """Put the journal's lines in the places of the old ones, and everything on the disk."""
        with self._opened() as file:
            os.fsync(file.fileno())
            if not self._journal.exists():
                return
        tally = Tally()
        with staged_file(self.path) as staging, staging.open("wb") as merged, self._opened() as file:
            retried = self._retried()
            newer = next(retried, None)
            for line in file:
                record = json.loads(line)
                if newer and newer[0]["index"] == record["index"]:
                    (record, line), newer = newer, next(retried, None)
                merged.write(line)
                tally.add(record, line)
            retried.close()
        self.tally = tally
        with self._plain_errors():
            self._journal.unlink()

    def _retried(self) -> Generator[tuple[Record, bytes]]:
        """The journal, up to a line that a kill or a power cut tore."""
        with self._journal.open("rb") as journal:
            for line in journal:
                if (record := _parsed(line)) is None:
                    return
                yield record, line

    @contextmanager
    def _opened(self, *, torn: bool = False) -> Iterator[BinaryIO]:
        """The output, if it is still as this run left it. With `torn`, part of another line may follow."""
        lost = StorageError(
            f"{self.path} was deleted, moved or changed during the run. The same command goes on from what is there."
        )
        with self._plain_errors():
            if not self.path.exists():
                raise lost
            with self.path.open("r+b") as file:
                size = os.fstat(file.fileno()).st_size
                if size < self.tally.size or (size > self.tally.size and not torn):
                    raise lost
                yield file

    def _accept(self, line: bytes, row: Row) -> bool:
        if not line.endswith(b"\n"):
            # A kill tears the last line, and a power cut may pad it with zeros.
            opening = b'{"index":%d,' % self.tally.rows
            return opening.startswith(line.rstrip(b"\0")[: len(opening)])
        record = _parsed(line)
        if record is None or (record["index"], record["line"]) != (self.tally.rows, row.line):
            return False
        # A row that an earlier release could not read may have another value now.
        if "error" not in record and to_json(record["input"]) != to_json(row.value):
            return False
        self.tally.add(record, line)
        return True

    def _plain_errors(self) -> AbstractContextManager[None]:
        return os_errors_as(StorageError, f"Cannot write {self.path}", "Once that is fixed, the same command resumes.")


def _record_of(index: int, row: Row, outcome: object, *, final: bool) -> tuple[Record, bytes]:
    record: Record = {"index": index, "line": row.line, "input": row.value}
    if isinstance(outcome, ModelyardError):
        outcome.index = None  # it counts from the start of a call, not of the file
        record |= {"error": str(outcome).encode(errors="replace").decode()} | ({} if final else {RETRY: True})
    else:
        record["result"] = outcome
    try:
        return record, f"{to_json(record)}\n".encode()
    except PipelineError as error:
        return _record_of(index, row, error, final=True)


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_whole = line.endswith(b"\n") and isinstance(record, dict) and record.keys() >= {"index", "line", "input"}
    return record if is_whole else None
