"""Fits arguments to constructors that other people wrote."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import Parameter
from typing import Any

Factory = Callable[..., Any]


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


def from_folder(cls: Factory, section: Mapping[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """What a class receives of its section in a model folder's `configuration.json`.

    That file may have been written for ModelScope's class of the same name, so modelyard's constructors get only the
    keys that they know. A plugin's constructor gets every key. Neither can be pointed at another folder.
    """
    names = section.keys() if has_own_constructor(cls) else {*known, *named_parameters(cls)}
    return {key: value for key, value in section.items() if key in names and key not in ("type", "model_dir")}


def has_own_constructor(cls: Factory) -> bool:
    """Whether the constructor is a plugin's, and not one of modelyard's."""
    constructor = inspect.getattr_static(cls, "__init__") if isinstance(cls, type) else cls
    return not str(getattr(constructor, "__module__", "")).startswith("modelyard.")


def _constructors(cls: Factory) -> Iterator[list[Parameter]]:
    if not isinstance(cls, type):
        yield list(inspect.signature(cls).parameters.values())
        return
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            yield list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
