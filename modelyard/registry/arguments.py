"""Fits arguments to constructors that other people wrote."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import Parameter
from typing import Any, TypeVar

Factory = Callable[..., Any]
_Constructor = TypeVar("_Constructor", bound=Factory)


def named_parameters(cls: Factory) -> set[str]:
    """The keywords that a class's constructor names, and those of the constructors that it may hand the rest to."""
    names = set()
    for parameters in _constructors(cls):
        names |= {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return names


def offered(cls: Factory, **arguments: Any) -> dict[str, Any]:
    """Those of modelyard's own arguments that the constructor takes.

    None is passed only where the constructor requires the argument. Elsewhere it would override a default, or clash
    with what the constructor gives its base beside `**kwargs`.
    """
    names = named_parameters(cls)
    required = {p.name for p in inspect.signature(cls).parameters.values() if p.default is p.empty}
    return {key: value for key, value in arguments.items() if key in names and (value is not None or key in required)}


def known_keys(constructor: _Constructor) -> _Constructor:
    """Mark a constructor that takes only the keys it names, and its base's load keys or options.

    A folder's `configuration.json` may have been written for ModelScope's class of the same name, so its other keys are
    passed over. An unmarked constructor gets every key, and checks them itself.
    """
    vars(constructor)["known_keys"] = True
    return constructor


def takes_known_keys(cls: Factory) -> bool:
    constructor = inspect.getattr_static(cls, "__init__") if isinstance(cls, type) else cls
    return getattr(constructor, "known_keys", False)


def from_folder(cls: Factory, section: Mapping[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """What a class receives of its section in `configuration.json`. It cannot be pointed at another folder."""
    names = {*known, *named_parameters(cls)} if takes_known_keys(cls) else section.keys()
    return {key: value for key, value in section.items() if key in names and key not in ("type", "model_dir")}


def _constructors(cls: Factory) -> Iterator[list[Parameter]]:
    if not isinstance(cls, type):
        yield list(inspect.signature(cls).parameters.values())
        return
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            yield list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
