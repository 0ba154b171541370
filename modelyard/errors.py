"""Every error that a user can cause, and the helpers that word them."""

import difflib
import errno
import importlib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from types import ModuleType

_SYSTEM_FAULTS = {
    *(errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN),
    *(errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
# ONNX Runtime, our kernels, torch and gloo have no exception types for these.
_RUNTIME_FAULTS = (
    "bad_alloc|bad allocation|allocate memory|out of memory|there is no memory|Available memory of"
    "|(CUDA|CUBLAS|CUDNN) (failure|error)|_STATUS_ALLOC_FAILED|NCCL error|Connection (closed|reset) by peer"
)


class ModelyardError(Exception):
    """The base of modelyard's errors. When one item of many failed, `index` is its position."""

    index: int | None = None

    def __str__(self) -> str:
        message = Exception.__str__(self)  # KeyError's would put it in quotes
        return message if self.index is None else f"Input {self.index}: {message}"


class ConfigError(ModelyardError, ValueError):
    """A config file, an argument or an option is wrong."""


class InputError(ModelyardError, ValueError):
    """An input cannot be processed."""


class RegistryError(ModelyardError, KeyError):
    """A name is not registered, or is registered twice."""


class HubError(ModelyardError):
    """A model's files cannot be found or downloaded."""


class ModelError(ModelyardError):
    """A model's files are damaged or unsupported, or the model failed while it ran."""


class MachineError(ModelError):
    """The machine failed, and not the input: memory ran out, or a process died or hung. Another try may succeed."""


class DeviceError(ModelyardError):
    """A device is missing, or cannot run what was asked of it."""


class StorageError(ModelyardError):
    """Files cannot be written."""


class PipelineError(ModelyardError):
    """A pipeline cannot be used as it is, or one of its hooks failed."""


class MissingExtraError(ModelyardError, ImportError):
    """An optional dependency is not installed."""


class ModelyardWarning(UserWarning):
    """Something did not go as asked, and the work went on."""


class Blame(Enum):
    """Whose fault it is that an input failed."""

    INPUT = auto()
    MACHINE = auto()
    UNKNOWN = auto()  # it may be the fault of another input in the same batch


def blame_for(error: BaseException) -> Blame:
    if any(map(_is_machine_fault, _chain(error, "__cause__"))):
        return Blame.MACHINE
    return Blame.INPUT if isinstance(error, InputError) else Blame.UNKNOWN


def was_interrupted(error: BaseException) -> bool:
    """Ctrl-C within an import can come out as another error."""
    return any(isinstance(each, KeyboardInterrupt) for each in _chain(error, "__context__"))


def _is_machine_fault(error: BaseException) -> bool:
    if isinstance(error, MachineError | DeviceError | StorageError | HubError | MissingExtraError | MemoryError):
        return True
    if isinstance(error, OSError):
        return isinstance(error, ConnectionError | TimeoutError) or error.errno in _SYSTEM_FAULTS
    from_runtime = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return from_runtime and re.search(_RUNTIME_FAULTS, str(error)) is not None


def _chain(error: BaseException | None, link: str) -> list[BaseException]:
    found: list[BaseException] = []
    while error is not None and error not in found:  # `raise error from error` makes a loop
        found.append(error)
        error = getattr(error, link)
    return found


def warn(message: str) -> None:
    warnings.warn(message, ModelyardWarning, stacklevel=2)


def suggest(name: object, names: Iterable[str]) -> str:
    """A sentence that offers the valid names nearest to `name`, or all of them when none is near."""
    valid = sorted(set(names))
    folded = {each.casefold(): each for each in valid}
    if near := difflib.get_close_matches(str(name).casefold(), folded, n=3):
        return f"Did you mean {' or '.join(repr(folded[each]) for each in near)}?"
    return f"Choose from: {', '.join(valid)}." if valid else "There are none."


@contextmanager
def blaming(
    origin: str, note: str = "", kinds: tuple[type[ModelyardError], ...] = (ConfigError, DeviceError, RegistryError)
) -> Iterator[None]:
    """Say where a wrong name or value came from. `note` is added when a name is not registered."""
    try:
        yield
    except kinds as error:
        error.args = (f"{origin}: {error}{note if isinstance(error, RegistryError) else ''}",)
        raise


@contextmanager
def os_errors_as(kind: type[ModelyardError], failure: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}. {advice}".strip()) from error


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import a module that comes with an extra, or say in one line what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{purpose} needs the {extra} extra: run pip install ".[{extra}]" in a clone of modelyard.'
        ) from error
