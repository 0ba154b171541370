"""What runs in Ray's worker processes, and the recipe that they build their pipeline from."""

import hashlib
import os
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from modelyard.config import read_config
from modelyard.errors import MachineError, ModelyardError
from modelyard.integrations.ray.cluster import Placement, import_ray
from modelyard.pipelines import Pipeline, build_pipeline
from modelyard.registry import MODELS, PIPELINES, PREPROCESSORS
from modelyard.registry.tasks import DECLARED, task_named
from modelyard.runtime.resources import keep_to_share
from modelyard.tasks import Inputs

_REGISTRIES = (PIPELINES, MODELS, PREPROCESSORS)
_PATH_KEYS = ("source", "adapter", "draft_model", "tuning_results")

MAX_DEATHS = 2  # one may be the machine's fault


@dataclass(frozen=True)
class Recipe:
    """What another process, perhaps on another machine, needs to build a pipeline."""

    imports: list[str]
    payload: bytes  # pickled apart, since its classes may come from modules that only `imports` can find
    device: Any
    threads: Any

    @classmethod
    def of(cls, config: Any = None, **keywords: Any) -> Self:
        """Takes the keywords of `build_pipeline`. A config file is read here, and need exist nowhere else."""
        user, _ = read_config(config)
        config = {key: value for key, value in user if key in user.model_fields_set}
        if user.model:
            config["model"] = _anchored(user.model)
        arguments = {**_anchored(keywords), "model": _anchored(keywords.get("model")), "config": config}
        words = set(_words(arguments))
        words |= {str(task_named(word).name) for word in words}
        tasks = {name: task for name, task in DECLARED.items() if name in words}
        payload = import_ray().cloudpickle.dumps((arguments, tasks, list(_classes(words))))
        device, threads = keywords.get("device") or user.device, keywords.get("threads") or user.model.get("threads")
        return cls(user.imports, payload, device, threads)

    def build(self) -> Pipeline:
        read_config({"imports": self.imports})
        arguments, tasks, classes = pickle.loads(self.payload)
        for number, group, name, registered in classes:
            _REGISTRIES[number].register_module(group, name, registered, force=True)
        DECLARED.update(tasks)
        return build_pipeline(**arguments)


def _anchored(source: Any) -> Any:
    """Workers have working directories of their own."""
    if isinstance(source, Mapping):
        return {key: _anchored(value) if key in _PATH_KEYS else value for key, value in source.items()}
    is_here = isinstance(source, str | os.PathLike) and os.path.exists(source)
    return str(Path(source).absolute()) if is_here else source


def _classes(words: set[str]) -> Iterator[tuple[int, str, str, Any]]:
    """The registered classes that a config may mean. Those of a script or a notebook pickle as their code."""
    for number, registry in enumerate(_REGISTRIES):
        for entry in registry.entries():
            if words & {entry.group, entry.name}:
                yield number, entry.group, entry.name, registry.get(entry.name, entry.group)


def _words(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _words(part)


class Ledger:
    """Counts the workers that died on each piece of work. Without it, Ray retries a row that kills them for ever.

    It is an actor beside the driver. A restarted worker keeps its id, so one that never released its work has died.
    """

    def __init__(self) -> None:
        self._held: dict[str, bytes] = {}
        self._deaths: Counter[bytes] = Counter()

    def hold(self, worker: str, work: bytes) -> int:
        """Returns how many workers have died holding that work."""
        self.bury(worker)
        self._held[worker] = work
        return self._deaths[work]

    def release(self, worker: str) -> None:
        self._held.pop(worker, None)

    def bury(self, worker: str) -> None:
        """Count its death now, for work that goes to another worker before this one has restarted."""
        if worker in self._held:
            self._deaths[self._held.pop(worker)] += 1


class PipelineActor:
    """`layout` reads a batch's inputs and writes their outcomes: results or ModelyardErrors."""

    def __init__(self, recipe: Recipe, placement: Placement, layout: Any, ledger: Any) -> None:
        self._pipe = _load(recipe, placement)
        self._layout = layout
        # A graph gives plain numbers its own types, and refuses the float64 and int64 arrays that Arrow would make.
        self._arrays = task_named(self._pipe.task).input != Inputs.ARRAYS or self._pipe.preprocessor is not None
        self._ledger = ledger
        self._ray = import_ray()
        self._id = self._ray.get_runtime_context().get_actor_id()

    def __call__(self, batch: Any) -> Any:
        return self._layout.write(batch, self._run(self._layout.read(batch, arrays=self._arrays)))

    def name(self) -> str:
        """What the ledger knows it by."""
        return str(self._id)

    def _run(self, inputs: list[Any]) -> list[Any]:
        """A batch that keeps killing its worker runs row by row, and a row that does so fails."""
        work = hashlib.sha256(pickle.dumps(inputs)).digest()
        if self._ray.get(self._ledger.hold.remote(self._id, work)) < MAX_DEATHS:
            # An iterator, since a list of messages would be taken for one conversation.
            outcomes = list(self._pipe(iter(inputs), on_error="return"))
            for error in (outcome for outcome in outcomes if isinstance(outcome, ModelyardError)):
                error.index = None  # a place in a batch means nothing to the user
            self._ledger.release.remote(self._id)
            return outcomes
        self._ledger.release.remote(self._id)
        if len(inputs) > 1:
            return [outcome for value in inputs for outcome in self._run([value])]
        return [MachineError(f"The worker died {MAX_DEATHS} times on this input. It may need more memory.")]


def resolved_config(recipe: Recipe, placement: Placement) -> dict[str, Any]:
    with _load(recipe, placement) as pipe:
        return pipe.config


def _load(recipe: Recipe, placement: Placement) -> Pipeline:
    """Ray only keeps count of what it hands out, and leaves it to a worker to take no more."""
    keep_to_share(placement.num_cpus)
    if not placement.num_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return recipe.build()
