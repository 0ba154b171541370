"""Imports the modules that register classes: the built-in ones, and those that installed packages name.

Nothing here takes a lock. Python's import locks already make one thread wait for a module that another is importing,
and a lock of our own would deadlock with them as soon as a plugin looked something up.
"""

import functools
import importlib
import pkgutil
from contextvars import ContextVar
from typing import NamedTuple

from modelyard.errors import warn

ENTRY_POINT_GROUP = "modelyard.plugins"


class Plugin(NamedTuple):
    name: str
    module: str
    distribution: str
    error: str | None = None  # why it could not be imported


_broken: dict[Plugin, Plugin] = {}
_importing = ContextVar("importing_plugins", default=False)


@functools.cache
def load_builtins(packages: tuple[str, ...]) -> None:
    """Import every module of these packages, so that adding a file to one is all that registering takes."""
    for package in packages:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)


def load_plugins() -> list[Plugin]:
    """Import every installed plugin. A broken one warns once, and the rest still load."""
    if _importing.get():  # a plugin is looking something up, and the next one may need it to be complete
        return []
    token = _importing.set(True)
    try:
        return [_broken.get(plugin) or _load(plugin) for plugin in _installed()]
    finally:
        _importing.reset(token)


@functools.cache
def _installed() -> list[Plugin]:
    from importlib.metadata import entry_points

    return [
        Plugin(point.name, point.value.partition(":")[0].strip(), point.dist.name if point.dist else point.name)
        for point in entry_points(group=ENTRY_POINT_GROUP)
    ]


def _load(plugin: Plugin) -> Plugin:
    try:
        importlib.import_module(plugin.module)
    except (Exception, SystemExit) as error:
        failed = plugin._replace(error=f"{type(error).__name__}: {error}")
        if _broken.setdefault(plugin, failed) is failed:
            warn(f"The plugin {plugin.name!r} of {plugin.distribution} failed to load: {failed.error}")
    return _broken.get(plugin, plugin)
