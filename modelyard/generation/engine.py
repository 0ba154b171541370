"""Continuous batching: requests join and leave a running batch between steps."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from modelyard.errors import InputError, ModelError, PipelineError
from modelyard.generation.decoder import Decoder, Logits, Room, Slot
from modelyard.generation.draft_model import DraftModel
from modelyard.generation.prefixes import BLOCK_TOKENS, Prefixes
from modelyard.generation.request import Request
from modelyard.generation.scheduler import Scheduler
from modelyard.generation.watching import CacheUse, Watcher
from modelyard.runtime import cancellation
from modelyard.runtime.process import Owner

_CLOSED = "The pipeline was closed while this request was under way."
_INTERRUPTED = "The batch that this request ran in was interrupted."
_RECHECK_SECONDS = 1  # Ctrl-C can cut a notification short


class Engine:
    """Runs requests on a decoder.

    It has no thread of its own. Whichever caller is waiting for something takes the next step, for everyone. So a lone
    caller pays for no hand-over, Ctrl-C lands in the work itself, and nothing runs while nobody wants a result.
    """

    def __init__(
        self,
        decoder: Decoder,
        prefixes: Prefixes | None = None,
        drafts: DraftModel | None = None,
        room: Room | None = None,
    ) -> None:
        self._decoder = decoder
        self._prefixes = prefixes
        self._scheduler = Scheduler(drafts, room)
        # The lock is entered directly. A Condition's `with` is Python code, in which Ctrl-C can leave it held for good.
        self._lock = threading.RLock()
        self._turn = threading.Condition(self._lock)
        self._stepper: int | None = None  # the thread that owns the decoder and the running requests
        self._closed = False
        self._owner = Owner()
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.cache_use = self._measure_cache()  # as of the last step, so that any thread may read it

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
        try:
            while self._await_turn(ready):
                self._try_step()
                self._end_turn()
        finally:
            self._end_turn()  # wherever Ctrl-C landed

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[Decoder]:
        """The decoder, for a moment in which no step runs. Release any slot that you open in it."""
        self._owner.check()
        try:
            self._await_turn(lambda: False)
            yield self._decoder
        finally:
            self._end_turn()

    def cancel(self, request: Request) -> None:
        """Give up a request. It never waits for a step, because a dropped stream's finaliser may call it within one."""
        if not request.done and self._owner.here:
            request.cancelled = True
            self._tidy_unless_busy()

    def close(self) -> None:
        """Let the step under way end, and refuse further ones."""
        if not self._owner.here:
            return
        with self._lock:
            self._closed = True
            # A signal handler may get here within its own thread's step, which cannot be waited for.
            while self._stepper not in (None, threading.get_ident()):
                self._turn.wait(_RECHECK_SECONDS)
            self._tidy_unless_busy()

    def _await_turn(self, ready: Callable[[], object]) -> bool:
        """Whether the caller must step. One busy thread can keep the turn, so the others check after every step."""
        with self._lock:
            while not ready():
                if self._closed:
                    raise PipelineError(_CLOSED)
                cancellation.check()
                if self._stepper is None:
                    self._stepper = threading.get_ident()
                    return True
                self._turn.wait(_RECHECK_SECONDS)
            return False

    def _tidy_unless_busy(self) -> None:
        with self._lock:
            if self._stepper is None:
                try:
                    self._stepper = threading.get_ident()
                    self._end_turn()
                finally:
                    self._end_turn()  # wherever Ctrl-C landed

    def _end_turn(self) -> None:
        """Free what was cancelled or closed meanwhile, and let the next thread in."""
        with self._lock:
            if self._stepper != threading.get_ident():
                return
            try:
                for request in [request for request in self._scheduler.running if request.cancelled]:
                    self._retire(request)
                if self._closed and hasattr(self, "_decoder"):
                    self._fail_running(PipelineError(_CLOSED))
                    del self._decoder
                    self._prefixes = self._scheduler.drafts = self._scheduler.room = None
                self.cache_use = self._measure_cache()
            except BaseException:
                if self._scheduler.running:  # one may have lost its slot, and still be listed
                    self._fail_running(ModelError(_INTERRUPTED))
                raise
            finally:
                self._stepper = None
                self._turn.notify_all()

    def _measure_cache(self) -> CacheUse:
        room, prefixes = self._scheduler.room, self._prefixes
        return CacheUse(room.budget, room.used, prefixes.size if prefixes else 0) if room else CacheUse()

    def _try_step(self) -> None:
        try:
            self._step()
        except Exception as error:
            self._fail_running(error)
        except BaseException:
            self._fail_running(ModelError(_INTERRUPTED))
            raise

    def _step(self) -> None:
        while request := self._scheduler.must_start_again():
            self._release(request)
            self._scheduler.set_back(request)
        if admitted := self._scheduler.admit():
            for request, slot in zip(admitted, self._decoder.open([each.context for each in admitted]), strict=True):
                self._start(request, slot)
        if not self._scheduler.running:
            return

        plan = self._scheduler.plan()
        logits = self._decoder.step([feed for share in plan for feed in share.feeds()])
        for request, count, draft, drafter in plan:
            if request.scores_prompt:
                within = count - (count == request.pending)
                request.score_prompt(logits[:within])
                logits = logits[within:]
            self._count_fed(request, count)
            if not request.pending and request.unforked:
                request.slots += [self._decoder.fork(request.slots[0]) for _ in request.search.live[1:]]
            elif not request.pending:
                rows = len(request.slots)
                self._advance(request, logits[:rows])
                if draft:
                    drafter.record(self._confirm(request, draft, logits[rows:]), len(draft))
                self._write_forced(request, logits.shape[1])
                logits = logits[rows + len(draft) :]

    def _start(self, request: Request, slot: Slot) -> None:
        for watcher in self.watchers:
            watcher.started(request)
        if self._scheduler.room:
            self._scheduler.room.foresee(slot, request.length)
        prefixes = None if request.scores_prompt else self._prefixes_for(request)
        request.slots, request.fed = [slot], prefixes.recall(slot, request.tokens) if prefixes else 0

    def _prefixes_for(self, request: Request) -> Prefixes | None:
        return self._prefixes if request.length <= self._scheduler.turning_point else None

    def _write_forced(self, request: Request, vocabulary_size: int) -> None:
        """Tokens that a grammar leaves no choice about are written now. The next step feeds them all together."""
        try:
            while not request.done and request.search.is_forced:
                self._advance(request, np.zeros((1, vocabulary_size), np.float32))
        except InputError as error:
            request.error = error
            self._retire(request)

    def _count_fed(self, request: Request, count: int) -> None:
        request.fed += count
        if request.fed % BLOCK_TOKENS < count and len(request.slots) == 1 and (prefixes := self._prefixes_for(request)):
            prefixes.keep(request.slots[0], request.search.live[0], request.fed)

    def _confirm(self, request: Request, draft: list[int], logits: Logits) -> int:
        """While the search chooses what the draft guessed, the logits for its next choice are already here."""
        accepted = 0
        while accepted < len(draft) and not request.done and request.search.live[0][-1] == draft[accepted]:
            self._count_fed(request, 1)
            self._advance(request, logits[accepted : accepted + 1])
            accepted += 1
        if not request.done:
            self._decoder.rewind(request.slots[0], len(draft) - accepted)
        return accepted

    def _advance(self, request: Request, logits: Logits) -> None:
        try:
            parents = request.search.advance(logits)
        except Exception as error:  # one request's rules or numbers went wrong, and the others go on
            request.error, parents = error, []
        for watcher in self.watchers:
            watcher.advanced(request)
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

    def _release(self, request: Request) -> None:
        for slot in request.slots:
            self._decoder.release(slot)

    def _retire(self, request: Request) -> None:
        self._release(request)
        self._scheduler.running.remove(request)
        request.done = True

    def _fail_running(self, error: Exception) -> None:
        """After a step that broke off, no sequence's state can be trusted."""
        if self._prefixes:
            self._prefixes.clear()
        self._decoder.reset()
        if self._scheduler.drafts:
            self._scheduler.drafts.reset()
        for request in self._scheduler.running:
            request.error, request.done = error, True
        self._scheduler.running.clear()
