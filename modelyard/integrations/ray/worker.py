"""What runs in Ray's worker processes."""

import hashlib
import os
import pickle
from collections import Counter
from typing import Any, Protocol

from modelyard.errors import ModelyardError, PipelineError
from modelyard.integrations.ray.cluster import import_ray
from modelyard.integrations.ray.placement import Placement
from modelyard.integrations.ray.recipe import Recipe
from modelyard.pipelines import Pipeline
from modelyard.registry.tasks import task_named
from modelyard.runtime.resources import keep_to_share
from modelyard.tasks import Inputs

MAX_DEATHS = 2  # one may be the machine's fault


class Ledger:
    """Counts the workers that died on each piece of work. Without it, Ray retries a row that kills them for ever.

    It is an actor beside the driver. A restarted worker keeps its id, so one that never released its work has died.
    """

    def __init__(self) -> None:
        self._held: dict[str, bytes] = {}
        self._deaths: Counter[bytes] = Counter()

    def hold(self, worker: str, work: bytes) -> int:
        """Returns how many workers have died holding that work."""
        if worker in self._held:
            self._deaths[self._held[worker]] += 1
        self._held[worker] = work
        return self._deaths[work]

    def release(self, worker: str) -> None:
        del self._held[worker]


class Layout(Protocol):
    """Where an Arrow table has its inputs, and how it takes their outcomes: each a result or a ModelyardError."""

    def read(self, batch: Any, *, arrays: bool = True) -> list[Any]:
        """`arrays` says whether Arrow's lists of numbers become arrays."""

    def write(self, batch: Any, outcomes: list[Any]) -> Any: ...


class PipelineActor:
    def __init__(self, recipe: Recipe, placement: Placement, layout: Layout, ledger: Any) -> None:
        self._pipe = _load(recipe, placement)
        self._layout = layout
        # A graph gives plain numbers its own types, and refuses the float64 and int64 arrays that Arrow would make.
        self._arrays = task_named(self._pipe.task).input != Inputs.ARRAYS or self._pipe.preprocessor is not None
        self._ledger = ledger
        self._ray = import_ray()
        self._id = self._ray.get_runtime_context().get_actor_id()

    def __call__(self, batch: Any) -> Any:
        return self._layout.write(batch, self._run(self._layout.read(batch, arrays=self._arrays)))

    def _run(self, inputs: list[Any]) -> list[Any]:
        """A batch that keeps killing its worker runs row by row, and a row that does so fails."""
        work = hashlib.sha256(pickle.dumps(inputs)).digest()
        if self._ray.get(self._ledger.hold.remote(self._id, work)) < MAX_DEATHS:
            # An iterator, since a list of messages would be taken for one conversation.
            outcomes = list(map(_unnumbered, self._pipe(iter(inputs), on_error="return")))
            self._ledger.release.remote(self._id)
            return outcomes
        self._ledger.release.remote(self._id)
        if len(inputs) > 1:
            return [outcome for value in inputs for outcome in self._run([value])]
        return [PipelineError(f"The worker died {MAX_DEATHS} times on this input. It may need more memory.")]


def resolved_config(recipe: Recipe, placement: Placement) -> dict[str, Any]:
    with _load(recipe, placement) as pipe:
        return pipe.config


def _load(recipe: Recipe, placement: Placement) -> Pipeline:
    """Ray only keeps count of what it hands out, and leaves it to a worker to take no more."""
    keep_to_share(placement.num_cpus)
    if not placement.num_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return recipe.build()


def _unnumbered(outcome: Any) -> Any:
    if isinstance(outcome, ModelyardError):
        outcome.index = None  # a place in a batch means nothing to the user
    return outcome
