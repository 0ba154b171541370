"""Moves ONNX Runtime's tuning results between models and JSON files, in the format of its `offline_tuning` tool."""

import contextlib
import filecmp
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelyard.config.tuning_results import TuningResults, parse_results, read_results
from modelyard.errors import ConfigError, ModelError, StorageError, warn
from modelyard.files import staged_file, write_json
from modelyard.hub.onnx_files import check_data_files, data_files, is_onnx, read_model

__all__ = ["TuningResults", "embed", "extract", "merge", "pprint", "read"]

_KEY = "tuning_results"
_CONFLICTS_SHOWN = 20

_File = str | os.PathLike[str]


def read(file: _File) -> list[TuningResults]:
    """The results in a JSON file or in an .onnx file, checked. A model that has none gives an empty list."""
    path = Path(file)
    if not is_onnx(path.name):
        return read_results(path)
    return _embedded(read_model(path), path) or []


def extract(model: _File, output: _File) -> list[TuningResults]:
    """Write the results that are embedded in a model to a JSON file, and return them."""
    target, path = _output(output, ".json"), Path(model)
    results = _embedded(read_model(path), path)
    if results is None:
        raise ModelError(f"{path} has no tuning results. `modelyard tuning embed` adds them.")
    with staged_file(target) as staging:
        write_json(staging, results)
    return results


def merge(output: _File, *files: _File) -> list[TuningResults]:
    """Write the results of several files as one, and return them.

    Results are grouped by provider and validators. Where files disagree, the first wins, and a warning says so.
    """
    target, results = _output(output, ".json"), _merged(files)
    with staged_file(target) as staging:
        write_json(staging, results)
    return results


def embed(output: _File, model: _File, *files: _File, force: bool = False) -> list[TuningResults]:
    """Write a copy of a model that holds the merged results of `files`, and return them.

    `output` may be `model` itself. External weights stay external, and are copied if the folder is another.
    `force` replaces results that the model already has.
    """
    target, path, results = _output(output, ".onnx"), Path(model), _merged(files)
    proto = read_model(path)
    places = [place for place, entry in enumerate(proto.metadata_props) if entry.key == _KEY]
    if places and not force:
        raise ConfigError(
            f"{path} has tuning results already. Replace them with --force (force=True), "
            "and to keep them too, list the model among the files."
        )
    for place in reversed(places):
        del proto.metadata_props[place]
    proto.metadata_props.add(key=_KEY, value=json.dumps(results))

    names = data_files(proto, path)
    check_data_files(path, names)
    with contextlib.ExitStack() as stack:  # everything is written before anything is renamed, the graph last
        stack.enter_context(staged_file(target)).write_bytes(proto.SerializeToString())
        for name in names:
            if _needs_copy(path.parent / name, target, name):
                shutil.copyfile(path.parent / name, stack.enter_context(staged_file(target.parent / name)))
    return results


def pprint(file: _File) -> None:
    """Print the results in a JSON file or in an .onnx file."""
    print(describe(file))


def describe(file: _File) -> str:
    """What `pprint` prints."""
    lines = []
    for entry in read(file):
        lines += [_shown(entry["ep"]), "  validators"]
        lines += [f"    {_shown(key)}: {_shown(value)}".rstrip() for key, value in entry["validators"].items()]
        for operator, kernels in entry["results"].items():
            lines.append(f"  {_shown(operator)}")
            lines += [f"    {_shown(parameters)}: kernel {kernel}" for parameters, kernel in kernels.items()]
    return "\n".join(lines) or f"{file} has no tuning results."


def _shown(text: str) -> str:
    return text if text.isprintable() else repr(text)  # a file's text must not steer the terminal


def _embedded(model: Any, path: Path) -> list[TuningResults] | None:
    stored = [entry.value for entry in model.metadata_props if entry.key == _KEY]
    return parse_results(stored[-1], f"The {_KEY} entry of {path}") if stored else None


def _merged(files: Sequence[_File]) -> list[TuningResults]:
    if not files:
        raise ConfigError("Name at least one file of tuning results.")
    groups: dict[Any, TuningResults] = {}
    first_seen: dict[Any, _File] = {}
    conflicts = []
    for file, entry in [(name, found) for name in files for found in read(name)]:
        machine = entry["ep"], frozenset(entry["validators"].items())
        group = groups.setdefault(machine, {**entry, "results": {}})
        for operator, kernels in entry["results"].items():
            for parameters, kernel in kernels.items():
                kept = group["results"].setdefault(operator, {}).setdefault(parameters, kernel)
                winner = first_seen.setdefault((machine, operator, parameters), file)
                if kept != kernel:
                    place = _shown(f"{entry['ep']} {operator} {parameters}")
                    conflicts.append(f"{place}: kept {kept} from {winner}, not {kernel} from {file}")
    if conflicts:
        more = ["..."] * (len(conflicts) > _CONFLICTS_SHOWN)
        warn(
            "\n  ".join([f"{len(conflicts)} conflict(s); the first value wins:", *conflicts[:_CONFLICTS_SHOWN], *more])
        )
    return list(groups.values())


def _output(file: _File, suffix: str) -> Path:
    """Arguments in the wrong order must not put JSON in a model's place, or the reverse."""
    if Path(file).suffix.lower() != suffix:
        raise ConfigError(f"{file} is the file to write, so its name must end in {suffix}. Check the arguments' order.")
    return Path(file)


def _needs_copy(source: Path, graph: Path, name: str) -> bool:
    """Whether the weights are not yet beside the new graph. Other weights that have their name are left alone."""
    copy = graph.parent / name
    inside = copy.resolve().is_relative_to(graph.parent.resolve())
    if inside and copy != graph and not os.path.lexists(copy):
        return True
    if inside and copy != graph and (copy.samefile(source) or filecmp.cmp(source, copy, shallow=False)):
        return False
    raise StorageError(f"Cannot write {graph}: its weights belong at {copy}, and a link or another file is there.")
