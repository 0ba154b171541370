"""Shares a stream of batches out over Ray actors, and gives their outcomes back in order.

Ray Data is not used here, since it keeps a batch for the actor that first had it. If that actor's node is lost and no
other has room, nothing after that batch can be written.
"""

import heapq
import pickle
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from modelyard.errors import Blame, InputError, MachineError, ModelyardError, PipelineError, blame_for
from modelyard.integrations.ray.cluster import import_ray

BATCHES_AHEAD = 32  # for each actor: how far the others go on while one batch is late
GREETING_SECONDS = 1.0  # between calls to an actor that is away. Ray would log each retry of its own

Batch = list[bytes]


class Pickles:
    """A layout whose values come back exactly as they were, whatever their types."""

    def read(self, batch: Batch, *, arrays: bool = True) -> list[Any]:
        return list(map(pickle.loads, batch))

    def write(self, batch: Batch, outcomes: Iterable[Any]) -> Batch:
        return [_pickled(_plain_error(each) if isinstance(each, ModelyardError) else each) for each in outcomes]


class Dispatcher:
    """`actors` are `PipelineActor`s that restart and retry no call. Each may appear again, to have a call queued."""

    def __init__(self, actors: Sequence[Any], ledger: Any) -> None:
        self._ray = import_ray()
        self._ledger = ledger
        self._ahead = BATCHES_AHEAD * len(set(actors))
        self._names: dict[Any, str] = {}
        self._free: deque[Any] = deque()
        self._calls: dict[Any, tuple[Any, int | None]] = {}  # the actor, and the batch's number unless it is starting
        self._unsent: list[int] = []  # a heap
        self._inputs: dict[int, Batch] = {}
        self._outcomes: dict[int, Batch] = {}
        self._away, self._next_greeting = list(actors), 0.0

    def run(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        numbered, due = enumerate(batches), 0
        while True:
            self._send(numbered)
            if not self._inputs:
                return
            self._receive(wait=due not in self._outcomes)
            if due in self._outcomes:
                self._send(numbered)  # so that the actors work while the caller does
                del self._inputs[due]
                yield self._outcomes.pop(due)
                due += 1

    def _send(self, numbered: Iterator[tuple[int, Batch]]) -> None:
        while True:
            if not self._unsent and len(self._inputs) < self._ahead and (following := next(numbered, None)):
                number, self._inputs[number] = following
                self._unsent.append(number)
            if not (self._unsent and self._free):
                return
            actor, number = self._free.popleft(), heapq.heappop(self._unsent)
            self._calls[actor.__call__.remote(self._inputs[number])] = actor, number

    def _receive(self, *, wait: bool) -> None:
        if time.monotonic() >= self._next_greeting:
            self._calls |= {actor.name.remote(): (actor, None) for actor in self._away}
            self._away, self._next_greeting = [], time.monotonic() + GREETING_SECONDS
        if wait and not self._calls:
            time.sleep(GREETING_SECONDS)
        ready, _ = self._ray.wait(list(self._calls), timeout=GREETING_SECONDS if wait else 0)
        for call in ready:
            actor, number = self._calls.pop(call)
            try:
                answer = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                self._take_back(actor, number, error)
                continue
            if number is None:
                self._names[actor] = answer
            else:
                self._outcomes[number] = answer
            self._free.append(actor)

    def _take_back(self, actor: Any, number: int | None, error: Exception) -> None:
        """A lost batch is sent again. An actor that cannot start, or that raises an error, stops the job."""
        kinds = self._ray.exceptions
        if number is not None and not isinstance(error, kinds.RayTaskError):
            self._ray.get(self._ledger.bury.remote(self._names[actor]))
            heapq.heappush(self._unsent, number)
        elif not isinstance(error, kinds.ActorUnavailableError):
            raise PipelineError(f"Ray stopped the job, which the same command resumes: {error}") from error
        self._away.append(actor)


def _plain_error(error: ModelyardError) -> ModelyardError:
    """A pickle loses an error's causes, and may be unable to call the constructor of a plugin's class."""
    kinds = {Blame.INPUT: InputError, Blame.MACHINE: MachineError, Blame.UNKNOWN: ModelyardError}
    return kinds[blame_for(error)](str(error))


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return pickle.dumps(PipelineError(f"The result cannot be sent from its worker: {error}."))
