"""Jinja's sandbox, with bounds on time and memory.

Jinja keeps a template away from Python, but lets it loop, recurse and multiply as its variables say, and on a server
those come from strangers. Here the clock is read at every turn of a loop, call, filter and operator, and whatever can
make a large value from small ones in a single step is measured before it runs.
"""

import contextvars
import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jinja2 import Template, nodes, pass_context, runtime, sandbox, visitor

MAX_SECONDS = 2.0  # of this thread's processor time, so a busy machine refuses nothing more than an idle one
MAX_SIZE = 64_000_000  # in characters, of one value and of all that is written
MAX_BITS = 4096

_ITEM_SIZE = 8  # what a place in a list counts for
_GROWING = frozenset(
    {"batch", "center", "expandtabs", "indent", "join", "ljust", "replace", "rjust", "slice", "to_bytes", "tojson"}
    | {"translate", "truncate", "urlize", "wordwrap", "zfill"}
)
_FORMATTING = frozenset({"format", "format_map", "strftime_now"})
_WIDTH = re.compile(r"[%:][^\s\d]{0,4}(\d+)")


@dataclass
class _Budget:
    deadline: float
    written: int = 0


_budget: contextvars.ContextVar[_Budget] = contextvars.ContextVar("budget")


@contextmanager
def metered() -> Iterator[None]:
    """Templates are rendered within it."""
    token = _budget.set(_Budget(time.thread_time() + MAX_SECONDS))
    try:
        yield
    finally:
        _budget.reset(token)


class MeteredSandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **settings: Any) -> None:
        super().__init__(finalize=_written, optimized=False, **settings)
        self.filters = {name: _metered_filter(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters["metered"] = pass_context(lambda _, value: _checked(value))
        del self.globals["lipsum"]  # it writes as much as it is told to

    def metered_template(self, source: str) -> Template:
        return self.from_string(_Meters().visit(self.parse(source)).set_environment(self))

    def call(self, context: runtime.Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        own = [value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")]  # Jinja's
        arguments = _measured(getattr(function, "__name__", ""), arguments, [subject, *own])
        return _checked(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_BITS:
                raise ValueError(f"a number passes the limit of {MAX_BITS:,} bits")
        elif operator == "*" and (isinstance(left, Sized) or isinstance(right, Sized)):
            _check_size(_size(left) * _size(right))
        elif operator == "%" and isinstance(left, str):
            _measured("format", (left, right), [])
        return _checked(super().call_binop(context, operator, left, right))


class _Meters(visitor.NodeTransformer):
    """Puts a meter where the sandbox has no hook: in each loop, and around each `~`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_meter(nodes.Const(None))).set_lineno(node.lineno))
        node.test = node.test and _meter(node.test).set_lineno(node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _meter(self.generic_visit(node)).set_lineno(node.lineno)


def _meter(value: nodes.Node) -> nodes.Node:
    return nodes.Filter(value, "metered", [], [], None, None)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        _checked(None)
        return _checked(function(*_measured(name, arguments, keywords.values()), **keywords))

    return run


def _measured(name: str, arguments: tuple[Any, ...], others: Iterable[Any]) -> tuple[Any, ...]:
    """The arguments, if the result will fit. At worst it is as large as the product of the two largest."""
    if name not in _GROWING and name not in _FORMATTING:
        return arguments
    arguments = tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)
    values = [*arguments, *others]
    sizes = [1, 1, *map(_size, values)]
    if name in _FORMATTING:
        sizes += [int(width) for value in values if isinstance(value, str) for width in _WIDTH.findall(value)]
        sizes += [_size(part) for value in values if isinstance(value, tuple) for part in value]
    *_, second, first = sorted(sizes)
    _check_size(first * second)
    return arguments


def _size(value: Any) -> int:
    """A number counts as the width that it may stand for."""
    return abs(value) if isinstance(value, int) else _length(value)


def _length(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple):
        _checked(None)
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return sum(_ITEM_SIZE + _length(part) for part in parts)
    return 1


@pass_context
def _written(context: runtime.Context, value: Any) -> Any:
    """Macros and blocks gather their output before anyone sees it."""
    budget = _budget.get()
    budget.written += _length(value)
    _check_size(budget.written)
    return value


def _checked(value: Any) -> Any:
    # While a template is compiled there is no budget. Jinja takes the error to mean that a filter is not constant.
    if time.thread_time() > _budget.get().deadline:
        raise ValueError(f"it takes more than the limit of {MAX_SECONDS:g} seconds")
    if isinstance(value, str | list | tuple):
        _check_size(len(value) * (1 if isinstance(value, str) else _ITEM_SIZE))
    return value


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise ValueError(f"a value passes the limit of {MAX_SIZE:,} characters")
