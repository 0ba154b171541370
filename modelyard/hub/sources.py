"""Tells a folder from a hub id, and opens it."""

import difflib
import os
import re
from pathlib import Path

from modelyard.errors import ConfigError, HubError, suggest
from modelyard.hub.onnx_files import is_onnx
from modelyard.hub.repository import LocalFolder, LocalGraph, Repository, stays_inside

HUB_VARIABLE = "MODELYARD_HUB"
_SCHEMES = {"huggingface": "hf", "hf": "hf", "modelscope": "modelscope"}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def open_repository(
    source: str | os.PathLike[str], *, revision: str | None = None, local_files_only: bool = False
) -> Repository:
    """Open a folder, an ONNX file, a Hugging Face id, `hf://owner/name` or `modelscope://owner/name`.

    Nothing is downloaded yet. A folder wins over an id of the same name. `MODELYARD_HUB=modelscope` sends bare ids to
    ModelScope. After a hub's scheme, an id may go on to name one of its ONNX files: `hf://owner/name/onnx/model.onnx`.
    """
    name = os.fspath(source)
    if not name:
        raise HubError("The model's name is empty. Give a folder, or an id such as openai-community/gpt2.")
    if name.lower().endswith(".gguf") and not os.path.isdir(name) and (name.count("/") != 1 or os.path.exists(name)):
        raise HubError(gguf_refusal(name))
    if "://" in name:
        scheme, _, rest = name.partition("://")
        repo_id, graph = "/".join(rest.split("/")[:2]), "/".join(rest.split("/")[2:])
        well_formed = rest == repo_id or (is_onnx(graph) and stays_inside(graph))
        if scheme not in _SCHEMES.values() or not _HUB_ID.fullmatch(repo_id) or not well_formed:
            raise HubError(f"{name!r} is not a model id. Write owner/name, hf://owner/name or modelscope://owner/name.")
        repository = _open_remote(scheme, repo_id, revision, local_files_only)
        if graph:
            repository.source, repository.graph = name, graph
        return repository

    try:
        path = Path(name).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:  # RuntimeError: the ~user does not exist
        raise HubError(f"Cannot open {name}: {error}") from error
    if is_folder or (is_file and is_onnx(name)):
        if revision is not None:
            kind = "folder" if is_folder else "file"
            raise ConfigError(f"{name} is a {kind}, so it has no revision {revision!r}. Leave out the revision.")
        return LocalFolder(path) if is_folder else LocalGraph(path)
    if is_file:
        raise HubError(f"{name} is a file. Give the folder that holds the model: {path.absolute().parent}.")
    if is_onnx(name):
        raise HubError(_no_such_graph(path))
    if not isinstance(source, str) or not _HUB_ID.fullmatch(name):
        raise HubError(_no_such_folder(path))

    try:
        return _open_remote(_default_scheme(), name, revision, local_files_only)
    except HubError as error:
        if ("/" in name and path.parent.is_dir()) or _nearest_folders(path):
            raise HubError(f"{_no_such_folder(path)} As a hub id, it failed too: {error}") from error
        raise


def gguf_refusal(name: str) -> str:
    return (
        f"{name} is in llama.cpp's GGUF format, which modelyard does not read. Load the model that it was made from, "
        "which its card names as base_model, with precision='int8' or 'int4'."
    )


def _default_scheme() -> str:
    hub = os.environ.get(HUB_VARIABLE) or "huggingface"
    if hub.lower() not in _SCHEMES:
        raise ConfigError(f"{HUB_VARIABLE} is {hub!r}, which is not a hub. {suggest(hub, _SCHEMES)}")
    return _SCHEMES[hub.lower()]


def _open_remote(scheme: str, repo_id: str, revision: str | None, local_files_only: bool) -> Repository:
    if revision is not None and not stays_inside(revision):  # both caches name files after the revision
        raise ConfigError(f"{revision!r} is not a revision. Give a branch, a tag or a commit.")
    if scheme == "modelscope":
        from modelyard.hub.modelscope import ModelScopeRepository

        return ModelScopeRepository(repo_id, revision, local_files_only=local_files_only)

    from modelyard.hub.huggingface import HuggingFaceRepository

    return HuggingFaceRepository(repo_id, revision, local_files_only=local_files_only)


def _no_such_folder(path: Path) -> str:
    message = f"There is no folder {path.absolute()}."
    if nearest := _nearest_folders(path):
        return f"{message} Did you mean {' or '.join(map(str, nearest))}?"
    return f"{message} The nearest folder that exists is {_first_missing(path.absolute()).parent}."


def _no_such_graph(path: Path) -> str:
    _, _, siblings = next(os.walk(path.parent), ("", [], []))
    if graphs := list(filter(is_onnx, siblings)):
        return f"There is no file {path.absolute()}. {suggest(path.name, graphs)}"
    return f"There is no file {path.absolute()}. For one on a hub, write hf://owner/name/{path.name}."


def _first_missing(path: Path) -> Path:
    return next((step for step in reversed(path.parents) if not step.is_dir()), path)


def _nearest_folders(path: Path) -> list[Path]:
    """The folders whose names are like the first part of `path` that does not exist."""
    missing = _first_missing(path)
    _, siblings, _ = next(os.walk(missing.parent), ("", [], []))
    return [missing.with_name(name) for name in difflib.get_close_matches(missing.name, siblings)]
