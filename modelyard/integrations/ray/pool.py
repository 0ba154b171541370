"""A pipeline on a pool of Ray actors, over a data set or a stream of inputs."""

import os
from collections.abc import Generator, Iterable, Mapping
from itertools import islice
from typing import Any

from modelyard.config import check
from modelyard.errors import ConfigError, MachineError, ModelyardError
from modelyard.integrations.ray.cluster import Request, import_ray, place, start_local
from modelyard.integrations.ray.dispatch import Dispatcher, Pickles
from modelyard.integrations.ray.worker import Ledger, PipelineActor, Recipe, resolved_config

ROWS_PER_CALL = 64


def map_pipeline(
    dataset: Any,
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    input_column: str,
    output_column: str = "result",
    error_column: str = "error",
    actors: int | None = None,
    num_cpus: int | None = None,
    num_gpus: float | None = None,
    rows_per_call: int = ROWS_PER_CALL,
) -> Any:
    """A lazy data set with two more columns: each row's result, or else the message of its error.

    The pipeline is loaded once on trial, so a mistake in `config` is raised here. Then each actor loads it once.

    Args:
        dataset: A `ray.data.Dataset`.
        config: A config file or a mapping, such as `pipe.config`.
        actors: Unset, as many as the cluster has room for, with a CPU left over for reading and writing.
        num_cpus: For each actor, which runs that many threads. Unset, the config's `threads`, or else 1.
        num_gpus: For each actor. Unset, 1 if the device is "cuda", or is "auto" on a cluster that has GPUs.
        rows_per_call: How many rows an actor hands to its pipeline at once, and runs again if it dies.
    """
    data = import_ray("ray.data")
    from modelyard.integrations.ray.layouts import Columns

    if not isinstance(dataset, data.Dataset):
        raise ConfigError(f"map_pipeline takes a ray.data.Dataset, not {type(dataset).__name__}.")
    if not isinstance(rows_per_call, int) or rows_per_call < 1:
        raise ConfigError(f"rows_per_call is a whole number from 1, not {rows_per_call!r}.")
    columns = Columns(input_column, output_column, error_column)
    if names := dataset.columns(fetch_if_missing=False):
        columns.check(names)
    request = check(Request, {"actors": actors, "num_cpus": num_cpus, "num_gpus": num_gpus}, origin="map_pipeline")
    computed = isinstance(dataset, data.dataset.MaterializedDataset)
    return Pool(Recipe.of(config), request, spare=True, reads=not computed).map(dataset, columns, rows_per_call)


class Pool:
    """Places the actors, and tries the recipe on a worker. `config` is what it resolved to, and what they all load."""

    def __init__(self, recipe: Recipe, request: Request, *, spare: bool = False, reads: bool = False) -> None:
        self._ray = ray = import_ray()
        if not ray.is_initialized():
            start_local()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._placement = place(request, nodes, device=recipe.device, threads=recipe.threads, spare=spare)
        if reads and not self._placement.leaves_a_cpu:
            raise ConfigError(
                "The actors would take every CPU, and leave none to read the data set. "
                "Ask for fewer, or pass dataset.materialize()."
            )
        self._resources = {"num_cpus": self._placement.num_cpus, "num_gpus": self._placement.num_gpus}
        self.config = self._try(recipe)

    def map(self, dataset: Any, layout: Any, rows_per_call: int) -> Any:
        return dataset.map_batches(
            PipelineActor,
            fn_constructor_args=(Recipe.of(self.config), self._placement, layout, self._new_ledger()),
            compute=self._ray.data.ActorPoolStrategy(size=self._placement.actors),
            batch_size=rows_per_call,
            batch_format="pyarrow",
            **self._resources,
        )

    def outcomes(self, inputs: Iterable[Any], count: int, *, alone: bool = False) -> Generator[Any]:
        """The result or error of each input, in order. There are about `count`. With `alone`, none shares a batch."""
        number = max(1, min(self._placement.actors, count))
        size = 1 if alone else max(1, min(ROWS_PER_CALL, count // (4 * number)))  # a few long inputs are shared too
        layout, ledger, recipe, rest = Pickles(), self._new_ledger(), Recipe.of(self.config), iter(inputs)
        kind = self._ray.remote(
            max_restarts=-1, allow_out_of_order_execution=True, scheduling_strategy="SPREAD", **self._resources
        )(PipelineActor)
        actors = [kind.remote(recipe, self._placement, layout, ledger) for _ in range(number)]
        try:
            dispatcher = Dispatcher(actors * (2 if size == ROWS_PER_CALL else 1), ledger)
            for batch in dispatcher.run(iter(lambda: layout.write([], islice(rest, size)), [])):
                yield from layout.read(batch)
        finally:
            for actor in actors:
                self._ray.kill(actor)

    def _new_ledger(self) -> Any:
        here = {"ray.io/node-id": self._ray.get_runtime_context().get_node_id()}
        return self._ray.remote(num_cpus=0, label_selector=here)(Ledger).remote()

    def _try(self, recipe: Recipe) -> dict[str, Any]:
        trial = self._ray.remote(max_calls=1, max_retries=1, **self._resources)(resolved_config)
        try:
            return dict(self._ray.get(trial.remote(recipe, self._placement)))
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ModelyardError):
                raise error.cause from None
            raise
        except self._ray.exceptions.RayError as error:
            raise MachineError(f"A Ray worker died while it loaded the pipeline: {error}") from error
