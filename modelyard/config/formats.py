"""Parses a user's JSON, YAML or TOML config file."""

import json
import tomllib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 500_000  # YAML's aliases let a small file stand for a huge tree


def unique_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            unique_keys((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            return node

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from error


_json = partial(json.loads, object_pairs_hook=unique_keys)
_PARSERS: dict[str, Callable[[str], Any]] = {".json": _json, ".toml": tomllib.loads, ".yaml": _yaml, ".yml": _yaml}
SUFFIXES = frozenset(_PARSERS)


def parse_file(path: Path) -> dict[str, Any]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ConfigError(f"{path}: a config file's name ends in {', '.join(sorted(SUFFIXES))}.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        tree = parse(path.read_text(encoding="utf-8-sig"))
        _check_size(tree)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"Cannot read {path}: it is not UTF-8. Save it as UTF-8.") from error
    except RecursionError:
        raise ConfigError(f"Cannot read {path}: it nests deeper than {MAX_DEPTH} levels.") from None
    except ValueError as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error
    if not isinstance(tree, dict):
        raise ConfigError(f"{path} should hold keys and values, such as 'task' and 'model'.")
    return tree


def _check_size(tree: Any) -> None:
    pending = [(tree, 0)]
    seen = 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        seen += len(children)
        if seen > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        pending += [(child, depth + 1) for child in children]
