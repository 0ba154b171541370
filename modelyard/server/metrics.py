"""The server's figures, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """What /metrics reports. Labels come from the server's own routes and models, never from a request."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("modelyard_requests", "Requests that have ended.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "modelyard_request_seconds", "From a request's start to its end.", ["route"], buckets=_SECONDS, registry=own
        )
        self.queue = Gauge("modelyard_queue", "Requests that are running or waiting.", registry=own)
        self.slots = Gauge("modelyard_slots", "Requests in the running batch.", ["model"], registry=own)
        self.tokens = Counter("modelyard_tokens", "Tokens of finished requests.", ["model", "kind"], registry=own)
        self.first_chunk = Histogram(
            "modelyard_first_chunk_seconds", "Until a stream's first chunk.", ["model"], buckets=_SECONDS, registry=own
        )
        self.batches = Histogram(
            "modelyard_embedding_batch_size", "Texts embedded together.", ["model"], buckets=_SIZES, registry=own
        )
