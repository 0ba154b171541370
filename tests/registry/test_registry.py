import functools
from dataclasses import dataclass

import pytest

from modelyard.errors import ConfigError, RegistryError
from modelyard.registry import MODELS, PIPELINES, Registry, build_from_cfg


@dataclass
class Box:
    width: int
    height: int = 1


class Crate:
    pass


@pytest.fixture
def registry():
    made = Registry("things")
    made.register_module("storage", "box", Box)
    return made


def test_the_decorator_stacks_and_returns_the_class(registry):
    assert registry.register_module("a", "one")(registry.register_module("b", "two")(Crate)) is Crate
    assert registry.get("one", "a") is registry.get("two", "b") is Crate


def test_the_group_and_the_name_have_defaults(registry):
    registry.register_module(module_cls=Crate)
    assert registry.get("Crate") is registry.modules["default"]["Crate"] is Crate


@pytest.mark.parametrize(("name", "group"), [("crate", "storage"), ("box", "default"), ("box", "nowhere")])
def test_get_gives_none_for_a_miss(registry, name, group):
    assert registry.get(name, group) is None
    assert list(registry.modules) == ["storage"]


@pytest.mark.parametrize(
    ("name", "group", "hint"),
    [("bxo", "storage", "Did you mean 'box'"), ("zzz", "storage", "Choose from: box"), ("box", "x", "for storage")],
)
def test_a_miss_offers_names(registry, name, group, hint):
    with pytest.raises(KeyError, match=hint) as caught:  # the type that ModelScope raises
        build_from_cfg({"type": name}, registry, group)
    assert str(caught.value).startswith(f"'{name}' is not registered in things/{group}")


def test_a_duplicate_names_both_owners_and_changes_nothing(registry):
    with pytest.raises(RegistryError, match=r"test_registry\.Crate cannot take.*test_registry\.Box has it"):
        registry.register_module("storage", "box", Crate)
    assert registry.get("box", "storage") is Box


def test_force_replaces(registry):
    registry.register_module("storage", "box", Crate, force=True)
    assert registry.get("box", "storage") is Crate


def test_a_decorator_without_its_parentheses_is_refused(registry):
    with pytest.raises(RegistryError, match="register_module"):
        registry.register_module(Crate)


def test_entries_say_who_owns_a_name():
    assert ("text-generation", "gpt2", "modelyard.models.architectures.gpt2.GPT2") in MODELS.entries()
    assert MODELS.entry_of(MODELS.get("gpt2", "text-generation")).name == "gpt2"
    assert PIPELINES.entry_of(Crate) is None


@pytest.mark.parametrize("kind", ["box", Box, functools.partial(Box)])
def test_the_config_wins_over_default_arguments_and_neither_changes(registry, kind):
    cfg, defaults = {"type": kind, "width": 2}, {"width": 8, "height": 9}
    assert build_from_cfg(cfg, registry, "storage", defaults) == Box(2, 9)
    assert (cfg, defaults) == ({"type": kind, "width": 2}, {"width": 8, "height": 9})


def test_the_type_may_be_a_default_argument(registry):
    assert build_from_cfg({"width": 2}, registry, "storage", {"type": "box"}) == Box(2)


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ("box", "mapping"),
        ({"width": 1}, "'type' must be"),
        ({"type": 3}, "'type' must be"),
        ({"type": "box"}, "missing a required argument: 'width'"),
        ({"type": "box", "widht": 1}, "no argument 'widht'. Did you mean 'width'"),
        ({"type": functools.partial(Box), "widht": 1}, "no argument 'widht'"),
        ({"type": lambda width, /: width, "width": 1}, "positional only"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(registry, cfg, message):
    with pytest.raises(ConfigError, match=message):
        build_from_cfg(cfg, registry, "storage")


def test_a_constructors_own_error_is_not_disguised(registry):
    with pytest.raises(TypeError, match="has no len"):
        build_from_cfg({"type": lambda: len(1)}, registry)
