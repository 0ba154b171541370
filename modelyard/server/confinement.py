"""Keeps a request from steering a plugin to a file, a URL or a model.

By ModelScope's custom a string may well be a path or a URL. So unless its task declares that it reads text, a plugin is
never handed one that could be, which also holds for what native code opens. And while it runs a request, an audit hook
refuses it the network and the files that are not its own, which also holds for an address that it puts together itself.
This guards against a trusting plugin, not against a hostile one.
"""

import contextvars
import functools
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from modelyard.errors import InputError
from modelyard.pipelines import Pipeline
from modelyard.preprocessors.base import steps_of
from modelyard.registry.tasks import task_named
from modelyard.tasks import Inputs

_PATH_CHARACTERS = 4096
_ADDRESS = re.compile(
    r"""
      \s* (?: [/\\] | ~[^\s/\\]*[/\\] | [a-z]:[/\\] | [a-z][a-z0-9+.-]{0,31}:// | (?:file|concat|pipe):\S )
    | (?: .*[/\\] )? \.\. (?: [/\\] | $ )
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_NETWORK = frozenset({"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"})
_FILES = frozenset({"open", "os.listdir", "os.scandir"})
_WAY_OUT = "A plugin that is safe with any input says so with `confined = False`."


@dataclass
class _Cell:
    """What one request may read, and what it was refused."""

    readable: list[Path]
    refusal: str | None = None

    def refuse(self, deed: str) -> NoReturn:
        self.refusal = f"The pipeline tried to {deed}, which a request may not cause. {_WAY_OUT}"
        raise InputError(self.refusal)


_cell: contextvars.ContextVar[_Cell | None] = contextvars.ContextVar("cell", default=None)


class Confinement:
    """For a built-in task that is run by built-in parts alone, it does nothing."""

    def __init__(self, pipe: Pipeline) -> None:
        parts = [part if inspect.isroutine(part) else type(part) for part in (pipe, *steps_of(pipe.preprocessor))]
        task = task_named(pipe.task)
        by_task = getattr(pipe, "confined", _is_plugin(task.pipeline))
        declared = (task.pipeline, getattr(task.pipeline, "default_preprocessor", None))
        self._reads_text = task.input == Inputs.TEXT and all(part in declared or not _is_plugin(part) for part in parts)
        self.applies = by_task or any(getattr(part, "confined", _is_plugin(part)) for part in parts)
        if self.applies:
            folder = getattr(pipe.model, "model_dir", pipe.model)
            self._own = [*_installed(), *map(_code_of, [*parts, type(pipe.model)]), *_files_in(folder)]
            _install_hook()

    def screen(self, inputs: Iterable[str], options: Iterable[str] = ()) -> None:
        """Inputs pass if only the classes that declared them as text will see them."""
        for text in (*(() if self._reads_text else inputs), *options) if self.applies else ():
            # The shape is tested first, so that the answer never tells what exists outside the working directory.
            if _ADDRESS.match(text) or (len(text) <= _PATH_CHARACTERS and os.path.isfile(text.strip())):
                raise InputError(
                    f"{text[:80]!r} could be taken for a path or a URL, which a request may not name. "
                    f'Send a file\'s content as {{"base64": "..."}}. {_WAY_OUT}'
                )

    @contextmanager
    def running(self) -> Iterator[None]:
        cell = _Cell(list(self._own)) if self.applies else None
        token = _cell.set(cell)
        try:
            yield
        except Exception as error:
            if cell and cell.refusal:  # a library may have turned it into an error of its own
                raise InputError(cell.refusal) from error
            raise
        finally:
            _cell.reset(token)


def _is_plugin(part: Any) -> bool:
    return not str(getattr(part, "__module__", "")).startswith("modelyard.")


def _installed() -> list[Path]:
    """Python and its packages, which read their own data as they go."""
    folders = [sysconfig.get_path("stdlib"), *(each for each in sys.path if each.endswith("-packages"))]
    return [Path(folder).resolve() for folder in folders] + [Path(__file__).resolve().parents[1]]


def _code_of(part: Any) -> Path:
    """The package that a class came in, or else its one file."""
    module = sys.modules.get(str(getattr(part, "__module__", "")).partition(".")[0])
    file = Path(getattr(module, "__file__", None) or __file__).resolve()
    return file.parent if file.name == "__init__.py" else file


def _files_in(folder: Any) -> list[Path]:
    """One by one, since a hub's cache makes each a link to somewhere else."""
    paths = [Path(folder), *Path(folder).rglob("*")] if isinstance(folder, str | os.PathLike) else []
    return [path.resolve() for path in paths]


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    cell = _cell.get()
    if cell is None:
        return
    if event in _NETWORK:
        cell.refuse("use the network")
    if event not in _FILES or isinstance(arguments[0], int) or _is_importing():
        return
    path, flags = Path(os.fsdecode(arguments[0] or ".")).resolve(), arguments[2] if event == "open" else 0
    if event == "open" and path.is_dir():  # tempfile opens its files by way of their folder
        return
    if flags & (os.O_EXCL | os.O_TRUNC):  # a scratch file, which holds only what this request puts there
        cell.readable.append(path)
    elif not (flags & os.O_WRONLY or any(map(path.is_relative_to, cell.readable))):
        cell.refuse("read a file")


def _is_importing() -> bool:
    """What a module reads as it loads does not depend on any request."""
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in traceback.walk_stack(None))
