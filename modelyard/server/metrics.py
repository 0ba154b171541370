"""The server's figures, for Prometheus."""

import functools
import time
import weakref

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from modelyard.generation import Engine, Request
from modelyard.generation.watching import CacheUse

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_SECONDS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """What /metrics reports. Labels come from the server's own routes and models, never from a request."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        timed = functools.partial(Histogram, buckets=_SECONDS, registry=own)
        self.requests = Counter("modelyard_requests", "Requests that have ended.", ["route", "status"], registry=own)
        self.seconds = timed("modelyard_request_seconds", "From a request's start to its end.", ["route"])
        self.queue = Gauge("modelyard_queue", "Places of the requests that are running or waiting.", registry=own)
        self.waits = timed("modelyard_queue_seconds", "The wait for a thread, or for the batch.", ["model", "stage"])
        self.slots = Gauge("modelyard_slots", "Requests in the running batch.", ["model"], registry=own)
        self.cache = Gauge("modelyard_cache_bytes", "The attention cache.", ["model", "kind"], registry=own)
        self.tokens = Counter("modelyard_tokens", "Tokens of finished requests.", ["model", "kind"], registry=own)
        self.first_chunk = timed("modelyard_first_chunk_seconds", "Until a stream's first chunk.", ["model"])
        self.between_tokens = timed(
            "modelyard_token_seconds", "From one token of a request to its next.", ["model"], buckets=_TOKEN_SECONDS
        )
        self.batches = Histogram(
            "modelyard_embedding_batch_size", "Texts embedded together.", ["model"], buckets=_SIZES, registry=own
        )


class EngineWatcher:
    """Fills in one model's figures, for as long as somebody keeps it."""

    def __init__(self, engine: Engine, model: str, metrics: Metrics) -> None:
        self._engine = engine
        self._waits = metrics.waits.labels(model, "batch")
        self._between_tokens = metrics.between_tokens.labels(model)
        self._last_token: weakref.WeakKeyDictionary[Request, float | None] = weakref.WeakKeyDictionary()
        metrics.slots.labels(model).set_function(lambda: engine.active)
        for kind in CacheUse._fields:
            metrics.cache.labels(model, kind).set_function(functools.partial(self._cache_bytes, kind))
        engine.watchers.add(self)

    def started(self, request: Request) -> None:
        if request not in self._last_token:
            self._last_token[request] = None
            self._waits.observe(time.perf_counter() - request.created)

    def advanced(self, request: Request) -> None:
        now = time.perf_counter()
        if before := self._last_token.get(request):
            self._between_tokens.observe(now - before)
        self._last_token[request] = now

    def _cache_bytes(self, kind: str) -> float:
        return float(getattr(self._engine.cache_use, kind))
