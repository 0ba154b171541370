"""A call's options: checked once, then dealt out to the hooks."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import Field

from modelyard.config import LOAD_KEYS, Options, Record, check, field_names
from modelyard.errors import ConfigError

Keywords = dict[str, Any]


class Handling(Record):
    """The options that every pipeline takes."""

    batch_size: int | None = Field(None, ge=1, le=65_536)
    on_error: Literal["raise", "return"] = "raise"


class Call(NamedTuple):
    handling: Handling
    preprocess: Keywords
    forward: Keywords
    postprocess: Keywords
    stream: Keywords


def overlay(record: type, *levels: Mapping[str, Any]) -> Keywords:
    """Merge options, from the lowest precedence to the highest."""
    return functools.reduce((record if issubclass(record, Options) else Options).overlay, levels, {})


def take_handling(options: Mapping[str, Any], origin: str, prefix: str = "") -> tuple[Handling, Keywords]:
    """Part the options that every pipeline takes from its own."""
    if loading := sorted(options.keys() & {*LOAD_KEYS, "device"}):
        raise ConfigError(
            f"{origin}: '{prefix}{loading[0]}' says how the model is loaded. "
            "Give it to build_pipeline, or in a config's model section."
        )
    common = {key: value for key, value in options.items() if key in Handling.model_fields}
    return check(Handling, common, origin=origin, prefix=prefix), {k: v for k, v in options.items() if k not in common}


def check_options(record: type, options: Mapping[str, Any], also: Iterable[str] = (), **how: Any) -> Any:
    return check(record, options, noun="option", also=[*also, *Handling.model_fields, *LOAD_KEYS], **how)


def keywords_for(hook: Callable[..., Any], options: Any) -> Keywords:
    """A hook gets the options that it names, all of them for `**options`, or the record itself as `options`."""
    item, named, takes_all = _parameters(hook)
    wanted = [name for name in field_names(type(options)) if (takes_all or name in named) and name != item]
    fields = {name: getattr(options, name) for name in wanted}
    return {**fields, "options": options} if "options" in named else fields


def names(hook: Callable[..., Any], parameter: str) -> bool:
    """Whether the hook itself does. A decorator's wrapper does not speak for the function within."""
    return parameter in _parameters(hook)[1] and not hasattr(hook, "__wrapped__")


@functools.cache
def _parameters(hook: Callable[..., Any]) -> tuple[str, frozenset[str], bool]:
    """The name under which a hook takes its item, the other names, and whether it takes any keyword."""
    parameters = [p for p in inspect.signature(hook).parameters.values() if p.name != "self"]
    named = frozenset(p.name for p in parameters[1:] if p.kind is not p.VAR_KEYWORD)
    return parameters[0].name, named, any(p.kind is p.VAR_KEYWORD for p in parameters)
