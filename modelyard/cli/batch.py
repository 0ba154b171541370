"""Runs a pipeline over a whole file, resuming where an earlier run stopped."""

import functools
import hashlib
import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from modelyard import build_pipeline
from modelyard.cli.arguments import as_chat
from modelyard.cli.console import Status, note, progress
from modelyard.cli.results import ResultsFile
from modelyard.cli.rows import file_rows
from modelyard.config import check, read_config
from modelyard.errors import ConfigError, InputError
from modelyard.models.choice import choose_task
from modelyard.models.source import open_source
from modelyard.registry.tasks import task_named

# A run that was killed for its use of memory must be able to resume with less.
_MAY_CHANGE = frozenset(
    {"batch_size", "threads", "local_files_only", "draft_model", "attention_cache_mb", "prefix_cache_mb"}
)


class Runner(NamedTuple):
    """A pipeline, wherever it runs."""

    config: Mapping[str, Any]
    outcomes: Callable[[Iterable[Any], int], Generator[Any]]
    """From inputs, and about how many there are, to their results or errors in order."""


@contextmanager
def in_this_process(keywords: Mapping[str, Any]) -> Iterator[Runner]:
    with build_pipeline(**keywords) as pipe:
        yield Runner(pipe.config, lambda inputs, _: pipe(inputs, on_error="return"))


@contextmanager
def on_ray(keywords: Mapping[str, Any], address: str, resources: Mapping[str, Any]) -> Iterator[Runner]:
    from modelyard.integrations.ray.cluster import Request, connect
    from modelyard.integrations.ray.pool import Pool
    from modelyard.integrations.ray.worker import Recipe

    request, recipe = check(Request, resources, origin="--ray"), Recipe.of(**keywords)
    with redirect_stdout(sys.stderr), connect(address, logging_level=logging.ERROR):  # Ray prints what workers print
        pool = Pool(recipe, request)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # what stops a job comes back as an error
        yield Runner(pool.config, pool.outcomes)


def input_fields(keywords: Mapping[str, Any]) -> Sequence[str]:
    """The parts of an input of the task that these keywords of `build_pipeline` come to. No weights are fetched."""
    user, _ = read_config(keywords.get("config"))
    task, section = keywords.get("task") or user.task, {**user.model, **keywords}
    if task is None and (name := keywords.get("model") or user.model.get("source")):
        where = {key: section[key] for key in ("revision", "local_files_only", "adapter") if key in section}
        source = open_source({**where, "source": name})
        task = source.folder_config.task or choose_task(source)
    fields = task_named(task).fields
    return () if {*keywords, *user.pipeline}.intersection(fields) else fields  # an option may give one part


def run_file(
    start: AbstractContextManager[Runner],
    path: Path,
    output: Path,
    *,
    column: str | None,
    chat: bool,
    fields: Sequence[str],
) -> Status:
    """`start` is entered last, so that a mistake in either file is reported before a model is downloaded."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file." if path.exists() else f"There is no file {path}.")
    results = ResultsFile(output.resolve())
    if any(written.exists() and written.samefile(path) for written in (results.path, results.manifest)):
        raise ConfigError(f"{path} is both the input and the output. Choose another --output.")
    rows = functools.partial(file_rows, path, column, fields)
    total = sum(1 for _ in rows())
    if not total:
        raise InputError(f"{path} holds no inputs.")
    source = {"sha256": _digest(path), "column": column, "chat": chat}
    changed = InputError(f"{path} changed during the run, so results may not match their rows. Delete {output}.")

    with results.locked():
        results.resume(rows(), source)
        with start as runner:
            results.start(source, _identity(runner.config))
            if done := results.written:
                note(f"Resuming: {done:,} of {total:,} rows are done.")
            # The file is read twice, so that no row waits in memory, however far the runner reads ahead.
            readable = (row.value for row in islice(rows(), done, None) if not row.error)
            outcomes = runner.outcomes((as_chat(value) if chat else value for value in readable), total - done)
            with closing(outcomes), progress("rows", total, done) as report:
                for row in islice(rows(), done, None):
                    results.append(row, InputError(row.error) if row.error else next(outcomes, changed))
                    report(results.written, total)
    if _digest(path) != source["sha256"]:
        raise changed

    note(f"{output}: {results.written - results.failed:,} succeeded, {results.failed:,} failed.")
    if not results.failed:
        return Status.OK
    note(f"The first failure is on {results.first_failure}")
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
