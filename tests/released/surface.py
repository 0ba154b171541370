"""The public surface of the imported modelyard as plain data, and what in a recorded one no longer holds.

An entry's key says what it is, as in "import modelyard.pipeline" or "command run --chat". Its value is a mapping of
facts, which `_RULES` compares with today's.
"""

import ast
import enum
import functools
import importlib
import inspect
import json
import pkgutil
import re
import sys
import textwrap
import typing
from pathlib import Path

import typer

import modelyard
from modelyard import config, registry

# Plugins write these hooks, though their names are ModelScope's private ones.
HOOKS = {"_sanitize_parameters", "_instantiate_one", "_forward_one", "_stream_one"}
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__iter__", "__len__", "__add__", "__mul__"}
# The docs describe these in words, with no import path.
DESCRIBED = ["modelyard.errors", "modelyard.subtitles"]
ALSO = ["modelyard.tuning.describe"]

_MISSING = object()


def record(checkout):
    paths = {*_exported_paths(), *_documented_paths(checkout), *ALSO}
    paths = sorted(paths, key=lambda path: (path.count("."), path))
    homes = {}
    for path in paths:
        homes.setdefault(id(resolve(path)), path)

    entries = _tables()
    for path in paths:
        found = resolve(path)
        if callable(found) and homes[id(found)] != path:
            entries[f"import {path}"] = {"is": homes[id(found)]}
            continue
        entries[f"import {path}"] = facts = describe(found)
        if inspect.isclass(found) and _is_ours(found):
            bases = [base for base in found.__mro__[1:] if id(base) in homes or base.__module__ == "builtins"][:-1]
            facts |= {"bases": [homes.get(id(base), f"builtins.{base.__name__}") for base in bases]} if bases else {}
            for name, member in members(found).items():
                if all(members(base).get(name) != member for base in bases):
                    entries[f"member {path}.{name}"] = member
    # A pickled pipeline names the modules of its parts.
    for facts in list(entries.values()):
        if "path" in facts:
            entries.setdefault(f"import {facts['path'].rpartition('.')[0]}", {"kind": "module"})
    return dict(sorted(entries.items()))


def faults(recorded):
    """For each recorded entry that no longer holds, why."""
    tables, found = _tables(), {}
    for key, old in recorded.items():
        kind, _, path = key.partition(" ")
        if kind == "import":
            new = None if (value := resolve(path)) is _MISSING else {**describe(value), "object": value}
        elif kind == "member":
            owner, _, name = path.rpartition(".")
            new = members(resolve(owner)).get(name) if inspect.isclass(resolve(owner)) else None
        else:
            new = tables.get(key)
        if reasons := ["it is gone"] if new is None else list(_differences(old, new)):
            found[key] = "; ".join(reasons)
    # What is new is harmless, unless a released program now has to give it.
    for key, new in tables.items():
        if key not in recorded and new.get("required") and key.rpartition(" ")[0] in recorded:
            found[key] = "it is new and required"
    return found


def resolve(path):
    try:
        return importlib.import_module(path)
    except ImportError:
        owner, _, name = path.rpartition(".")
        return getattr(resolve(owner), name, _MISSING) if owner else _MISSING


# Python objects


def describe(value):
    if inspect.ismodule(value):
        return {"kind": "module"}
    if typing.get_origin(value) is typing.Literal:
        return {"choices": list(typing.get_args(value))}
    if inspect.isclass(value):
        constructed = _is_ours(value) and not issubclass(value, enum.Enum | dict)
        pickled = issubclass(value, modelyard.Pipeline | modelyard.Model | modelyard.Preprocessor)
        return {"kind": "class", **(_signature(value) if constructed else {}), **(_home(value) if pickled else {})}
    if inspect.isroutine(value):
        return {"kind": "coroutine" if inspect.iscoroutinefunction(value) else "function", **_signature(value)}
    if isinstance(value, set | frozenset | tuple) and all(isinstance(each, str) for each in value):
        return {"choices": sorted(value)}
    return _constant(value)


@functools.cache
def members(cls):
    """What modelyard's own classes give to `cls` and to its instances."""
    found = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        for name in {*_assigned_to_self(base), *inspect.get_annotations(base)}:
            found.setdefault(name, {})
        for name, raw in vars(base).items():
            if isinstance(raw, classmethod | staticmethod):
                found[name] = {**describe(getattr(cls, name, None)), "kind": "class method"}
            elif inspect.isfunction(raw):
                found[name] = describe(raw)
            else:
                found[name] = {"value": raw.value} if isinstance(raw, enum.Enum) else _constant(raw)
    public = {name for name in found if not name.startswith("_")} - {"model_config", "model_post_init"}
    hooks = HOOKS - ({"_forward_one"} if "_instantiate_one" not in found else set())
    return {name: found[name] for name in sorted(found.keys() & (public | hooks | PROTOCOLS))}


def _home(cls):
    return {"path": f"{cls.__module__}.{cls.__qualname__}"}


def _constant(value):
    return {"value": value} if isinstance(value, str | int | float) else {}


def _is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "modelyard"


def _assigned_to_self(cls):
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError):  # a class that was generated, such as the base of a named tuple
        return set()
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return {node.attr for node in stores if getattr(node.value, "id", None) == "self"}


def _signature(function):
    """Parameters as they are written, but that "*:" marks one that is keyword-only and "/:" one that is positional."""
    if hasattr(function, "model_rebuild"):
        function.model_rebuild()  # until a record is first used, its signature is pydantic's own
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a constructor that is inherited from a built-in class
        return {}
    marks = {"POSITIONAL_ONLY": "/:", "KEYWORD_ONLY": "*:", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return {
        "parameters": [
            marks.get(each.kind.name, "")
            + each.name
            + ("" if each.default is each.empty else f"={_text(each.default)}")
            for each in parameters
        ]
    }


def _text(default):
    default = default.value if isinstance(default, enum.Enum) else default
    return repr(default) if isinstance(default, str | int | float | tuple | list | dict | None) else "..."


def _exported_paths():
    names = [each.name for each in pkgutil.walk_packages(modelyard.__path__, "modelyard.") if each.ispkg]
    for module in map(importlib.import_module, ["modelyard", "modelyard.tuning", *names]):
        yield from (f"{module.__name__}.{name}" for name in getattr(module, "__all__", ()))
    for module in map(importlib.import_module, DESCRIBED):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        classes = [name for name in own if inspect.isclass(getattr(module, name))]
        yield from (f"{module.__name__}.{name}" for name in classes or own if not name.startswith("_"))


def _documented_paths(checkout):
    files = [
        checkout / "README.md",
        *(p for name in ("docs", "examples", "configs") for p in (checkout / name).rglob("*")),
    ]
    text = "\n".join(file.read_text("utf-8") for file in files if file.suffix in {".md", ".py", *config.SUFFIXES})
    paths = set(re.findall(r"\bmodelyard(?:\.\w+)+", text))
    for module, names in re.findall(r"from (modelyard(?:\.\w+)*) import ([\w, ]+)", text):
        paths |= {f"{module}.{name.split()[0]}" for name in names.split(",")}
    return {path for path in paths if resolve(path) is not _MISSING}  # the rest are metadata keys and entry points


# Config keys, registries, commands and routes


def _tables():
    return dict([*_config_keys(), *_registered(), *_commands(), *_routes()])


def _fields(key, record):
    yield key, {}
    for name, field in getattr(record, "model_fields", {}).items():
        facts = {"required": True} if field.is_required() else {"default": _text(field.default)}
        choices = list(_literals(field.annotation))
        yield f"{key} {field.alias or name}", facts | ({"choices": choices} if choices else {})


def _literals(annotation):
    if isinstance(annotation, enum.EnumType):
        yield from (each.value for each in annotation)
    for argument in typing.get_args(annotation):
        yield from [argument] if typing.get_origin(annotation) is typing.Literal else _literals(argument)


def _config_keys():
    for name in ("UserConfig", "FolderConfig", "SourceOptions", "LoadOptions"):
        yield from _fields(f"config {name}", getattr(config, name))


def _registered():
    for table in (registry.PIPELINES, registry.MODELS, registry.PREPROCESSORS):
        for group, classes in table.modules.items():
            for name, cls in classes.items():
                if not _is_ours(cls):
                    continue
                key = f"{table.name} {group}/{name}"
                yield key, _home(cls) | (_signature(cls) if table is not registry.MODELS else {})
                if table is registry.PIPELINES and name in (group, "onnx"):
                    yield from _fields(f"options {group}/{name}", cls.Options)


def _commands(command=None, key="command modelyard"):
    command = command or typer.main.get_command(resolve("modelyard.cli.app").app)
    yield key, {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facts = {"required": True} if each.required else {"default": _text(each.default)}
        choices = list(_literals(typing.get_type_hints(command.callback).get(each.name)))
        facts |= {"choices": choices} if choices else {}
        many = each.nargs == -1 or each.multiple
        facts["kind"] = "flag" if getattr(each, "is_flag", False) else "values" if many else "value"
        for name in [f"#{arguments.index(each) + 1}"] if each in arguments else [*each.opts, *each.secondary_opts]:
            yield f"{key} {name}", facts
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{key} {name}")


def _routes():
    from modelyard.server import create_app

    description = create_app([modelyard.Pipeline()]).openapi()

    def properties(schema):
        """Those of each alternative, with references followed."""
        if "$ref" in schema:
            schema = description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for alternative in schema.get("anyOf", ()):
            yield from properties(alternative)
        for name, inner in schema.get("properties", {}).items():
            yield name, inner, name in schema.get("required", ())

    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield (key := f"route {method.upper()} {path}"), {}
            for body in operation.get("requestBody", {}).get("content", {}).values():
                for name, inner, required in properties(body["schema"]):
                    facts = {"required": True} if required else {"default": _text(inner.get("default"))}
                    yield f"{key} {name}", facts | ({"choices": inner["enum"]} if "enum" in inner else {})
            for answer in operation["responses"]["200"]["content"].values():
                for name, _, _ in properties(answer.get("schema", {})):
                    yield f"{key} answers {name}", {}


# Comparison


def _differences(old, new):
    for fact, value in old.items():
        yield from _RULES.get(fact, _same)(fact, value, new)


def _same(fact, old, new):
    if new.get(fact, _MISSING) != old:
        yield f"its {fact} was {old!r} and is {new.get(fact)!r}"


def _choices(fact, old, new):
    yield from (f"{choice!r} is no longer a choice" for choice in old if choice not in new.get(fact, old))


def _is(fact, path, new):
    if resolve(path) is not new["object"]:
        yield f"it is no longer {path}"


def _bases(fact, paths, new):
    bases = getattr(new["object"], "__mro__", ())
    yield from (f"it no longer extends {path}" for path in paths if resolve(path) not in bases)


def _path(fact, path, new):
    if resolve(path) is not resolve(new.get(fact, "modelyard")):
        yield f"{path}, by which a pickle may name it, does not give it"


class _Parameter(typing.NamedTuple):
    mark: str
    name: str
    default: str | None


def _parameters(fact, old, new):
    pattern = re.compile(r"(\*:|/:|\*{0,2})(\w+)(?:=(.*))?")
    old, new = ([_Parameter(*pattern.fullmatch(text).groups()) for text in side] for side in (old, new.get(fact, ())))
    placed = [each for each in new if each.mark in ("", "/:")]
    named = {each.name: each for each in new if each.mark in ("", "*:")}
    kept = []
    for place, was in enumerate(old):
        if was.mark in ("*", "**"):
            now = next((each for each in new if each.mark == was.mark), None)
            if was.mark == "*" and len(placed) > place:
                yield f"{placed[place].name} takes what went to *{was.name}"
        elif was.mark == "*:":
            now = named.get(was.name)
        else:
            now = placed[place] if place < len(placed) else None
            now = now if was.mark == "/:" or now == named.get(was.name) else None
        kept.append(now)
        if now is None:
            yield f"the parameter {was.name} is gone or has moved"
        elif was.default not in (None, now.default):
            yield f"the default of {was.name} was {was.default} and is {now.default or 'gone'}"
    added = [each for each in new if each not in kept and each.mark not in ("*", "**")]
    yield from (f"{each.name} is a new required parameter" for each in added if each.default is None)


_RULES = {
    "bases": _bases,
    "choices": _choices,
    "is": _is,
    "parameters": _parameters,
    "path": _path,
    "required": lambda *_: (),  # it may become optional
}

if __name__ == "__main__":
    checkout, target = map(Path, sys.argv[1:])
    lines = [f"{json.dumps(key)}: {json.dumps(facts)}" for key, facts in record(checkout).items()]
    target.write_text("{\n" + ",\n".join(lines) + "\n}\n")
