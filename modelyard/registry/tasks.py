"""What each task declares about itself. The command line, the server, Ray and `verify` read it here."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from modelyard.errors import RegistryError
from modelyard.registry.registry import PIPELINES, PREPROCESSORS
from modelyard.tasks import InputKind, Inputs

_Class = TypeVar("_Class", bound=Callable[..., Any])

Recogniser = Callable[[Mapping[str, Any], Collection[str]], bool]

_FIELD, _VALUE = re.compile(r"\{(\w+)\}"), r"[\w-]{1,32}?"


@dataclass(frozen=True)
class Task:
    name: str | None
    pipeline: Any = None  # the class that declared it
    aliases: Sequence[str] = ()
    default_model: str | None = None
    input: InputKind = Inputs.UNDECLARED
    result_keys: Sequence[str] = ()
    routes: Sequence[str] = ()
    priority: int = 0
    recognises: Recogniser | None = None
    keywords: Sequence[str] = ()
    fields: Sequence[str] = ()
    alias_models: Mapping[str, str] | None = None

    @property
    def model_task(self) -> str | None:
        """The task whose models it runs."""
        return getattr(self.pipeline, "model_task", None) or self.name

    def model_for(self, name: str | None) -> str | None:
        """The default model, for the name that the user gave."""
        return (self.alias_models or {}).get(name or "", self.default_model)

    def options_in(self, name: str | None) -> dict[str, str]:
        """The options that a name gives, by filling in the fields of one of the aliases."""
        for alias in self.aliases:
            parts = _FIELD.split(alias)  # text and field names in turn
            pattern = "".join(f"(?P<{part}>{_VALUE})" if i % 2 else re.escape(part) for i, part in enumerate(parts))
            if found := re.fullmatch(pattern, name or ""):
                return found.groupdict()
        return {}


DECLARED: dict[str, Task] = {}
"""By name and by alias."""


def register_task(
    name: str,
    *,
    aliases: Sequence[str] = (),
    default_model: str | None = None,
    input: InputKind = Inputs.UNDECLARED,
    result_keys: Sequence[str] = (),
    routes: Sequence[str] = (),
    priority: int = 0,
    recognises: Recogniser | None = None,
    keywords: Sequence[str] = (),
    fields: Sequence[str] = (),
    alias_models: Mapping[str, str] | None = None,
) -> Callable[[_Class], _Class]:
    """Declare a task, and register the decorated class as its pipeline, and that one's default preprocessor.

    Args:
        aliases: Other names that users may give. One may have fields, as in "resize_to_{width}", and what a user
            writes in their place becomes the options of those names.
        default_model: What runs when no model is named.
        input: What it reads, such as `Inputs.TEXT`.
        result_keys: The keys that every result has, whichever pipeline gives it.
        routes: The server's routes whose inputs, options and results it has, such as "embeddings".
        priority: When no task is named and a checkpoint serves several, the highest is chosen.
        recognises: From a checkpoint's `config.json` and file names, whether it was made for this task. When no task
            is named, one that recognises the checkpoint comes before all others.
        keywords: What users may guess its name to be. The error for an unknown task that holds one points here.
        fields: The names of an input's parts. A file of inputs may have a column for each.
        alias_models: The default models of those aliases that need another.
    """

    def register(cls: _Class) -> _Class:
        PIPELINES.register_module(name, name, cls)
        if taken := [each for each in (name, *aliases) if each in DECLARED and DECLARED[each].pipeline is not cls]:
            raise RegistryError(f"{taken[0]!r} already names the task {DECLARED[taken[0]].name}. Choose another name.")
        if preprocessor := getattr(cls, "default_preprocessor", None):
            PREPROCESSORS.register_module(input.field, name, preprocessor)
        task = Task(
            name,
            cls,
            aliases,
            default_model,
            input,
            result_keys,
            routes,
            priority,
            recognises,
            keywords,
            fields,
            alias_models,
        )
        DECLARED.update(dict.fromkeys((name, *aliases), task))
        return cls

    return register


def has_head(*suffixes: str) -> Recogniser:
    """Recognises the checkpoints that a class such as `BertForMaskedLM` saved, by the end of its name."""
    return lambda config, _: any(str(name).endswith(suffixes) for name in config.get("architectures") or ())


def task_named(name: str | None) -> Task:
    """The task of that name or alias. One that nobody has declared promises nothing."""
    PIPELINES.load()
    return DECLARED.get(name or "") or next((task for task in DECLARED.values() if task.options_in(name)), Task(name))
