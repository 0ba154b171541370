"""Imports the modules that register classes: the built-in ones, and those that installed packages name."""

import functools
import importlib
import pkgutil
import threading
from typing import NamedTuple

from modelyard.errors import warn

ENTRY_POINT_GROUP = "modelyard.plugins"


class Plugin(NamedTuple):
    name: str
    module: str
    distribution: str
    error: str | None  # why it could not be imported


_lock = threading.RLock()
_plugins: list[Plugin] | None = None


@functools.cache
def load_builtins(package: str) -> None:
    """Import every module of a package, so that adding a file to it is all that registering takes."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def load_plugins() -> list[Plugin]:
    """Import every installed plugin, once. A broken one warns, and the rest still load."""
    global _plugins
    with _lock:
        if _plugins is None:
            from importlib.metadata import entry_points

            _plugins = []  # set first: a plugin may look something up while it is being imported
            for point in entry_points(group=ENTRY_POINT_GROUP):
                owner = point.dist.name if point.dist else point.name
                _plugins.append(Plugin(point.name, point.value, owner, _import_error(point.value)))
            for plugin in _plugins:
                if plugin.error:
                    warn(f"The plugin {plugin.name!r} of {plugin.distribution} failed to load: {plugin.error}")
        return list(_plugins)


def _import_error(module: str) -> str | None:
    try:
        pkgutil.resolve_name(module)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None
