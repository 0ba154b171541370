"""Continuous batching: requests join and leave a running batch between steps."""

import threading
from collections.abc import Callable

from modelyard.errors import ModelError, PipelineError
from modelyard.generation.decoder import Decoder, Feed, Logits
from modelyard.generation.request import Request
from modelyard.generation.scheduler import Scheduler
from modelyard.runtime import cancellation
from modelyard.runtime.process import Owner


class Engine:
    """Runs requests on a decoder.

    It has no thread of its own. Whichever caller is waiting for something takes the next step, for everyone. So a lone
    caller pays for no hand-over, Ctrl-C lands in the work itself, and nothing runs while nobody wants a result.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._scheduler = Scheduler()
        self._turn = threading.Condition()
        self._stepping = False  # whoever set it owns the decoder and the running requests
        self._closed = False
        self._owner = Owner()

    @property
    def active(self) -> int:
        """The number of requests that hold a slot."""
        return len(self._scheduler.running)

    def submit(self, request: Request) -> None:
        if not request.done:
            self._scheduler.waiting.append(request)

    def wait(self, ready: Callable[[], object]) -> None:
        """Return once `ready()` is true. It must come true by the time that the caller's requests are done."""
        self._owner.check()
        while True:
            with self._turn:
                self._turn.wait_for(lambda: not self._stepping or ready())
                if ready():
                    return
                if self._closed:
                    raise PipelineError("The pipeline was closed while this request was under way.")
                cancellation.check()
                self._stepping = True
            self._take_turn(self._step)

    def cancel(self, request: Request) -> None:
        """Give up a request. It never waits for a step, because a dropped stream's finaliser may call it within one."""
        if request.done or not self._owner.here:
            return
        request.cancelled = True
        with self._turn:
            if self._stepping:
                return
            self._stepping = True
        self._take_turn(lambda: None)

    def close(self) -> None:
        """Let the step under way end, and refuse further ones."""
        if not self._owner.here:
            return
        with self._turn:
            was_open, self._closed = not self._closed, True
            self._turn.wait_for(lambda: not self._stepping)
            if was_open:
                del self._decoder

    def _take_turn(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._fail_running(error)
        except BaseException:
            self._fail_running(ModelError("The batch that this request ran in was interrupted."))
            raise
        finally:
            with self._turn:
                try:
                    for request in [r for r in self._scheduler.running if r.cancelled and not self._closed]:
                        self._retire(request)
                finally:
                    self._stepping = False
                    self._turn.notify_all()

    def _step(self) -> None:
        if admitted := self._scheduler.admit():
            slots = self._decoder.open([request.context for request in admitted])
            for request, slot in zip(admitted, slots, strict=True):
                request.slots = [slot]

        plan = self._scheduler.plan()
        logits = self._decoder.step(
            [
                Feed(slot, tokens[request.fed : request.fed + count], int(count == request.pending))
                for request, count in plan
                for slot, tokens in zip(request.slots, request.search.live, strict=True)
            ]
        )
        for request, count in plan:
            request.fed += count
            if not request.pending:
                rows = len(request.slots)
                self._advance(request, logits[:rows])
                logits = logits[rows:]

    def _advance(self, request: Request, logits: Logits) -> None:
        try:
            parents = request.search.advance(logits)
        except Exception as error:  # one request's rules or numbers went wrong, and the others go on
            request.error, parents = error, []
        if not parents:
            self._retire(request)
        elif len(parents) > 1 or len(request.slots) > 1:
            # A parent's first child takes over its slot. Slots are released first, so that forks can reuse them.
            slots = request.slots
            for childless in set(range(len(slots))).difference(parents):
                self._decoder.release(slots[childless])
            request.slots = [
                self._decoder.fork(slots[parent]) if parent in parents[:child] else slots[parent]
                for child, parent in enumerate(parents)
            ]

    def _retire(self, request: Request) -> None:
        for slot in request.slots:
            self._decoder.release(slot)
        self._scheduler.running.remove(request)
        request.done = True

    def _fail_running(self, error: Exception) -> None:
        """After a step that broke off, no sequence's state can be trusted."""
        self._decoder.reset()
        for request in self._scheduler.running:
            request.error, request.done = error, True
        self._scheduler.running.clear()
