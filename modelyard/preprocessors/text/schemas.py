"""Changes to a JSON Schema before llguidance compiles it. Each one only ever makes the schema allow less."""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")
_COMBINED = ("$ref", "allOf", "anyOf", "oneOf")
_EXACT = 2**53  # llguidance holds every number as a double
_CLASS = re.compile(r"\\.|\[(\^)?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]?", re.DOTALL)  # or an escape, which starts none

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = f"({_YEAR}-(0[13-9]|1[0-2]|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "[0-9Tt-]*:[0-9]{2}:[0-5][0-9]([.][0-9]{1,9})?[Zz+-]"
# llguidance's own formats allow the year 0, 29 February in any year, and a 61st second in any minute.
# They also allow any number of decimals, which a small model fills with zeros until the length limit.
_FORMAT_STARTS = {"date": f"^{_DAY}", "date-time": f"^{_DAY}{_TIME}", "time": f"^{_TIME}"}


def tightened(schema: Schema) -> Schema:
    """Close the gaps through which llguidance would let an invalid value. A ValueError names one that stays open."""
    schema = _within(schema, tightened)
    for key, values in (("const", [schema.get("const")]), ("enum", schema.get("enum"))):
        if isinstance(values, list) and any(map(_is_inexact, values)):
            raise ValueError(f"{key} has an integer beyond 2**53. Make it a string.")
    for key, inward in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
        if isinstance(bound := schema.get(key), int) and _is_inexact(bound):
            schema[key] += inward * (abs(bound) >> 52)  # further than rounding can move it back
    if isinstance(least := schema.get("minProperties"), int) and least > len(_required(schema)) + 1:
        raise ValueError("minProperties could be met by repeating a key. List the keys in required.")
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _without_nul(pattern)
    if (start := _FORMAT_STARTS.get(str(schema.get("format")))) and isinstance(both := schema.get("allOf", []), list):
        schema["allOf"] = [*both, {"pattern": start}]
    return schema


def closed(schema: Schema) -> Schema:
    """Objects get only the keys that they list, since a model that may add keys of its own often never stops."""
    combined = [key for key in _COMBINED if key in schema]
    if "allOf" in combined or (combined and "properties" in schema):  # its keys are listed in several places
        return _within(schema, closed) | {key: schema[key] for key in combined}
    schema = _within(schema, closed)
    listed = schema.get("properties")
    if isinstance(listed, dict) and "patternProperties" not in schema and _required(schema) <= listed.keys():
        schema.setdefault("additionalProperties", False)
    return schema


def _within(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy, with each schema that is directly inside it changed."""

    def changed(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(changed, part))
        return change(part) if isinstance(part, dict) else part

    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: changed(part) for name, part in value.items()}
        elif key not in _VALUES:
            copy[key] = changed(value)
    return copy


def _required(schema: Schema) -> set[str]:
    return set(map(str, names)) if isinstance(names := schema.get("required"), list) else set()


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT


def _without_nul(pattern: str) -> str:
    """Where a class has all control characters, as `[^"]` does, llguidance also lets quotes and backslashes in."""
    return _CLASS.sub(lambda found: rf"[{found[0]}&&[^\x00]]" if found[1] else found[0], pattern)
