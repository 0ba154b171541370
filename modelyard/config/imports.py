"""A config's `imports`: modules that register classes without being an installed package."""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from modelyard.errors import ConfigError


def import_listed(entry: str, folder: Path) -> str:
    """Import a module's name or a file's path, looking in `folder` first.

    Returns the entry that imports it again from any working directory.
    """
    path = folder / Path(entry).expanduser()
    name, home = path.name.removesuffix(".py"), str(path.parent)
    top = name.partition(".")[0]
    importlib.invalidate_caches()
    sys.path.insert(0, home)
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot import {entry!r}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(home)

    beside = PathFinder.find_spec(top, [home])
    if beside is None:
        return entry
    imported = getattr(sys.modules[top], "__file__", None)
    if beside.origin and os.path.realpath(beside.origin) != os.path.realpath(imported or ""):
        raise ConfigError(f"cannot import {beside.origin}: {imported or 'a built-in module'} has its name. Rename it.")
    return str(path)
