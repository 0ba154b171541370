"""Answers of the peers that are not timed and do not change, kept on disk for each version and processor."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

from benchmarks import machine
from benchmarks.harness import Bench, Engine, Worker, cache_folder, log

Answer = TypeVar("Answer")


def remembered(engine: Engine, model: str, question: object, answer: Callable[[], Answer]) -> Answer:
    """`question` is whatever else the answer depends on. modelyard changes within a version, so it is always asked."""
    if engine.package == "modelyard":
        return answer()
    key = repr((engine.adapter, engine.options, engine.version, machine.processor(), model, question))
    path = cache_folder() / "answers" / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        log(f"asking {engine.name}, whose answer is kept for later runs")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(pickle.dumps(answer()))
        path.with_suffix(".part").rename(path)
    return pickle.loads(path.read_bytes())


@contextmanager
def reference(bench: Bench, engine: Engine, model: str) -> Iterator[Callable[..., Any]]:
    """A way to call an engine that is loaded only if some answer is not yet known."""

    @cache
    def worker() -> Worker:
        return stack.enter_context(bench.start(engine, model))

    def ask(*call: Any) -> Any:
        bench.versions[engine.package] = engine.version
        return remembered(engine, model, call, lambda: worker().call(*call).value)

    with ExitStack() as stack:
        yield ask
