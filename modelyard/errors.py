"""Every error that a user can cause, and the helpers that word them."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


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
