"""A two-level table of classes, and construction from a config. The signatures are ModelScope's."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

from modelyard.errors import ConfigError, RegistryError, suggest
from modelyard.registry.plugins import load_builtins, load_plugins

DEFAULT_GROUP = "default"

_Class = TypeVar("_Class", bound=Callable[..., Any])


class Entry(NamedTuple):
    group: str
    name: str
    owner: str  # the class's dotted path


class Registry:
    """Classes by group, then by name. Pipelines and models group by task, and preprocessors by field.

    `builtins` names the packages whose modules fill this registry. They, and installed plugins, are imported at the
    first lookup.
    """

    def __init__(self, name: str, *, builtins: str | tuple[str, ...] | None = None) -> None:
        self.name = name
        self._builtins = (builtins,) if isinstance(builtins, str) else builtins or ()
        self._groups: dict[str, dict[str, Any]] = {}

    def __repr__(self) -> str:
        return f"Registry({self.name!r})"

    @overload
    def register_module(
        self, group_key: str = ..., module_name: str | None = ..., module_cls: None = ..., force: bool = ...
    ) -> Callable[[_Class], _Class]: ...

    @overload
    def register_module(
        self, group_key: str = ..., module_name: str | None = ..., module_cls: _Class = ..., force: bool = ...
    ) -> _Class: ...

    def register_module(
        self,
        group_key: str = DEFAULT_GROUP,
        module_name: str | None = None,
        module_cls: Callable[..., Any] | None = None,
        force: bool = False,
    ) -> Any:
        """Register a class, as a decorator or by passing `module_cls`. The name defaults to the class's own.

        A name that is taken is refused, unless `force` is set.
        """
        if not isinstance(group_key, str) or not isinstance(module_name, str | None):
            raise RegistryError('A group and a name are strings: write @REGISTRY.register_module("task", "name").')

        def register(cls: _Class) -> _Class:
            # A clash is blamed on the newcomer. A package that is being imported cannot be loaded from within.
            root = cls.__module__.partition(".")[0]
            load_builtins(tuple(package for package in self._builtins if package.partition(".")[0] != root))
            name = module_name or cls.__name__
            group = self._groups.setdefault(group_key, {})
            if not force and group.get(name, cls) is not cls:
                raise RegistryError(
                    f"{_path(cls)} cannot take the name {name!r} in {self.name}/{group_key}: "
                    f"{_path(group[name])} has it. Choose another name, or pass force=True to replace it."
                )
            group[name] = cls
            return cls

        return register if module_cls is None else register(module_cls)

    def load(self) -> None:
        """Import the modules that register classes, unless that is done."""
        if self._builtins:
            load_builtins(self._builtins)
            load_plugins()

    @property
    def modules(self) -> Mapping[str, Mapping[str, Any]]:
        """Every class, by group and then by name."""
        self.load()
        return self._groups

    def get(self, module_key: str, group_key: str = DEFAULT_GROUP) -> Any:
        """The class of that name, or None."""
        return self.modules.get(group_key, {}).get(module_key)

    def require(self, module_key: str, group_key: str = DEFAULT_GROUP) -> Any:
        """The class of that name. A miss raises an error that lists the nearest names."""
        if (cls := self.get(module_key, group_key)) is not None:
            return cls
        message = f"{module_key!r} is not registered in {self.name}/{group_key}. "
        message += suggest(module_key, self.modules.get(group_key, {}))
        if elsewhere := [group for group, names in self.modules.items() if module_key in names]:
            message += f" That name is registered for {', '.join(elsewhere)}."
        raise RegistryError(message)

    def entry_of(self, cls: object) -> Entry | None:
        """Where that very class was first registered, or None."""
        for group, names in self.modules.items():
            for name, registered in names.items():
                if registered is cls:
                    return Entry(group, name, _path(cls))
        return None

    def entries(self) -> list[Entry]:
        """What is registered, and by whom."""
        return sorted(
            Entry(group, name, _path(cls)) for group, names in self.modules.items() for name, cls in names.items()
        )


_BUILTINS = (
    "modelyard.preprocessors",
    "modelyard.models.architectures",
    "modelyard.models.backends",
    "modelyard.pipelines.tasks",
)

PIPELINES = Registry("pipelines", builtins=_BUILTINS)
MODELS = Registry("models", builtins=_BUILTINS)
PREPROCESSORS = Registry("preprocessors", builtins=_BUILTINS)
TOOL_FORMATS = Registry("tool formats", builtins=_BUILTINS)


def build_from_cfg(
    cfg: Mapping[str, Any],
    registry: Registry,
    group_key: str = DEFAULT_GROUP,
    default_args: Mapping[str, Any] | None = None,
) -> Any:
    """Construct `cfg["type"]`, a registered name or a class. The other keys are arguments, over `default_args`."""
    if not isinstance(cfg, Mapping):
        raise ConfigError(f"A config is a mapping with a 'type', not {type(cfg).__name__}.")
    arguments = {**(default_args or {}), **cfg}
    kind = arguments.pop("type", None)
    cls = registry.require(kind, group_key) if isinstance(kind, str) else kind
    if not callable(cls):
        raise ConfigError(f"'type' must be a name in {registry.name}, or a class; it is {kind!r}.")
    check_arguments(cls, arguments)
    return cls(**arguments)


def check_arguments(cls: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    signature = inspect.signature(cls)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    for key in () if takes_any else arguments:
        if key not in signature.parameters:
            raise ConfigError(f"{_path(cls)} has no argument {key!r}. {suggest(key, signature.parameters)}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"Cannot build {_path(cls)}: {error}.") from None


def _path(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}" if hasattr(cls, "__qualname__") else repr(cls)
