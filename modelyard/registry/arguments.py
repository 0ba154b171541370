"""Fits arguments to constructors that other people wrote."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any


def named_parameters(cls: type) -> set[str]:
    """The keywords that a class's constructor names, and those of the constructors that it may hand the rest to."""
    names = set()
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names |= {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return names


def offered(cls: type, **arguments: Any) -> dict[str, Any]:
    """Those of modelyard's own arguments that the constructor takes."""
    names = named_parameters(cls)
    return {key: value for key, value in arguments.items() if key in names}


def from_folder(cls: type, section: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """What a class receives of its section in a model folder's `configuration.json`.

    That file may have been written for ModelScope's class of the same name, so modelyard's constructors get only the
    keys that they know. A plugin's constructor gets every key.
    """
    if _has_our_constructor(cls):
        names = {*known, *named_parameters(cls)} - {"model_dir", "model", "preprocessor"}
        return {key: value for key, value in section.items() if key in names}
    return dict(section)


def _has_our_constructor(cls: type) -> bool:
    return str(getattr(inspect.getattr_static(cls, "__init__"), "__module__", "")).startswith("modelyard.")
