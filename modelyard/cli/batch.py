"""Runs a pipeline over a whole file, resuming where an earlier run stopped."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from modelyard.cli.arguments import as_chat
from modelyard.cli.columns import Wanted
from modelyard.cli.console import Status, note, progress
from modelyard.cli.lines import Row
from modelyard.cli.results import RETRY, ResultsFile, Tally
from modelyard.cli.rows import InputFile
from modelyard.cli.runners import Runner
from modelyard.cli.tables import FIRST_ROW
from modelyard.config import read_config
from modelyard.errors import Blame, ConfigError, InputError, MachineError, ModelyardError, blame_for
from modelyard.models.choice import choose_task
from modelyard.models.source import open_source
from modelyard.registry.tasks import task_named

MAX_FAULTS_IN_A_ROW = 100  # of the machine's. One fault fails every row of a batch

# A run that was killed for its use of memory must be able to resume with less.
_MAY_CHANGE = frozenset(
    {"batch_size", "threads", "local_files_only", "draft_model", "attention_cache_mb", "prefix_cache_mb"}
)


def input_fields(keywords: Mapping[str, Any]) -> Sequence[str]:
    """The parts of an input of the task that these keywords of `build_pipeline` come to. No weights are fetched."""
    user, _ = read_config(keywords.get("config"))
    task, section = keywords.get("task") or user.task, {**user.model, **keywords}
    if task is None and (name := keywords.get("model") or user.model.get("source")):
        where: dict[str, Any] = {
            key: section[key] for key in ("revision", "local_files_only", "adapter") if key in section
        }
        source = open_source({**where, "source": name})
        task = source.folder_config.task or choose_task(source)
    fields = task_named(task).fields
    return () if {*keywords, *user.pipeline}.intersection(fields) else fields  # an option may give one part


def run_file(
    start: AbstractContextManager[Runner],
    path: Path,
    output: Path,
    wanted: Wanted,
    *,
    header: int | None,
    chat: bool,
    retry_failed: bool,
) -> Status:
    """`start` is entered last, so that a mistake in either file is reported before a model is downloaded."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file." if path.exists() else f"There is no file {path}.")
    results = ResultsFile(output.resolve())
    if any(written.exists() and written.samefile(path) for written in (results.path, results.manifest.path)):
        raise ConfigError(f"{path} is both the input and the output. Choose another --output.")

    rows = InputFile(path, wanted)
    with results.locked():
        rows = replace(rows, header=_header(rows, results) if header is None else header)
        source: dict[str, Any] = {"sha256": _digest(path), "column": wanted.column, "chat": chat}
        source |= {} if rows.header == FIRST_ROW else {"header": rows.header}
        if not (total := sum(1 for _ in rows)):
            raise InputError(f"{path} holds no inputs.")
        if description := rows.describe():
            note(description)
        results.resume(rows, source)
        with start as runner:
            results.start(source, _identity(runner.config))
            run = _Run(runner, rows, results, chat)
            run.finish(total, retry_failed=retry_failed)
    if _digest(path) != source["sha256"]:
        raise run.input_changed()
    return _report(output, results.tally)


@dataclass
class _Run:
    runner: Runner
    rows: InputFile
    results: ResultsFile
    chat: bool

    def finish(self, total: int, *, retry_failed: bool) -> None:
        results = self.results
        if done := results.tally.rows:
            note(f"Resuming: {done:,} of {total:,} rows are done.")
        if retry_failed and (count := results.tally.failed):
            note(f"Running {count:,} failed row(s) again.")
            self._answer(lambda: self._marked("error"), count)
        if done < total:
            self._answer(lambda: islice(enumerate(self.rows), done, None), total, done)
        if count := results.tally.to_retry:
            note(f"Running {count:,} failed row(s) again, one at a time.")
            self._answer(lambda: self._marked(RETRY), count, alone=True)

    def input_changed(self) -> InputError:
        return InputError(
            f"{self.rows.path} changed during the run, so results may not match their rows. Delete {self.results.path}."
        )

    def _marked(self, key: str) -> Iterator[tuple[int, Row]]:
        pairs = zip(self.results.records(), self.rows, strict=False)
        return ((record["index"], row) for record, row in pairs if key in record)

    def _answer(
        self, chosen: Callable[[], Iterator[tuple[int, Row]]], total: int, done: int = 0, *, alone: bool = False
    ) -> None:
        """`chosen` is called twice, so that no row waits in memory, however far the runner reads ahead."""
        values = (as_chat(row.value) if self.chat else row.value for _, row in chosen() if not row.error)
        outcomes, missing, faults = self.runner.outcomes(values, total - done, alone=alone), self.input_changed(), 0
        with closing(values), closing(outcomes), progress("rows", total, done) as report:
            for index, row in chosen():
                outcome = InputError(row.error) if row.error else next(outcomes, missing)
                blame = blame_for(outcome) if isinstance(outcome, ModelyardError) else None
                final = blame is Blame.INPUT or (alone and blame is Blame.UNKNOWN)
                self.results.put(index, row, outcome, final=final)
                report(done := done + 1, total)
                faults = 0 if blame is None else faults + (blame is Blame.MACHINE)
                if faults == MAX_FAULTS_IN_A_ROW and not alone:
                    break
        self.results.settle()
        if faults == MAX_FAULTS_IN_A_ROW and not alone:
            raise MachineError(
                f"The machine failed on {faults} rows in a row, so the run stops. Once that is fixed, the same command "
                f"resumes, and runs them again. The last failure was: {outcome}"
            )


def _header(rows: InputFile, results: ResultsFile) -> int:
    """A run that resumes reads its table as it did before."""
    if (earlier := results.earlier_input()) is None:
        return rows.find_header()
    return header if isinstance(header := earlier.get("header"), int) else FIRST_ROW


def _report(output: Path, tally: Tally) -> Status:
    note(f"{output}: {tally.rows - tally.failed:,} succeeded, {tally.failed:,} failed.")
    if not tally.failed:
        return Status.OK
    note(f"The first failure is on {tally.first_failure}")
    if tally.to_retry:
        note(f"{tally.to_retry:,} failed because of the machine. The same command runs those again.")
    return Status.INPUTS_FAILED


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config, without the settings that only change how fast the same results come."""
    return {
        key: _identity(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in _MAY_CHANGE
    }
