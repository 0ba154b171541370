"""What the writer of stored files and their tests share. The files name their own folder as `ROOT`."""

import pickle
from collections.abc import Mapping
from pathlib import Path

ROOT = "{root}"


def plain(value):
    """As JSON holds it. Classes and objects, which a config may have, become None."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float) else None


class Pickler(pickle.Pickler):
    """Writes an ordinary pickle, but for the paths under `root`, which `Unpickler` puts under its own."""

    def __init__(self, file, root):
        super().__init__(file)
        self.root = str(root)

    def persistent_id(self, value):
        if isinstance(value, str | Path) and str(value).startswith(self.root):
            return isinstance(value, Path), str(value).removeprefix(self.root)
        return None


class Unpickler(pickle.Unpickler):
    def __init__(self, file, root):
        super().__init__(file)
        self.root = str(root)

    def persistent_load(self, stored):
        is_path, rest = stored
        return Path(self.root + rest) if is_path else self.root + rest


def replace_in_json_files(root, old, new):
    for path in root.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(str(old).encode(), str(new).encode()))
