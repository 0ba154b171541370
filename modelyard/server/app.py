"""Puts the routes, the gate and the error handlers together."""

from collections.abc import Iterable, Mapping

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from modelyard import __version__
from modelyard.pipelines import Pipeline
from modelyard.server import audio, chat, completions, embeddings, models, pipelines, rerank, responses
from modelyard.server.access import Access
from modelyard.server.bounds import Limits
from modelyard.server.errors import ApiError, explain
from modelyard.server.gate import Gate
from modelyard.server.served import Service


def create_app(
    pipes: Iterable[Pipeline] | Mapping[str, Pipeline], *, limits: Limits | None = None, allow_no_key: bool = False
) -> FastAPI:
    """An ASGI app that serves these pipelines. They stay yours to close. A mapping's keys become their ids.

    If MODELYARD_API_KEY is set, requests must carry it. If not, they must be addressed to localhost, unless you pass
    `allow_no_key`.
    """
    access = Access.from_environment(allow_no_key=allow_no_key)
    service = Service(pipes, limits or Limits())
    app = FastAPI(title="modelyard", version=__version__, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.add_middleware(Gate, service=service, access=access)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)

    # The gate checks the key. This only tells the OpenAPI page about it.
    keyed = [Depends(HTTPBearer(auto_error=False))] if access.key else []
    for routes in (models, chat, responses, completions, embeddings, audio, rerank, pipelines):
        app.include_router(routes.router, dependencies=keyed)

    @app.get("/live", tags=["Operations"])
    async def live() -> dict[str, str]:
        """Answers for as long as the server runs, even while its models load."""
        return {"status": "ok"}

    @app.get("/ready", tags=["Operations"])
    async def ready() -> dict[str, str]:
        """Answers 503 while the models load, and once one has been closed."""
        if any(served.pipe._closed for served in service.served.values()):
            raise ApiError("A model has been closed.", status=503, code="not_ready")
        return {"status": "ok"}

    @app.get("/health", tags=["Operations"])
    async def health() -> dict[str, str]:
        """Answers once every model is loaded, however busy they are."""
        return {"status": "ok"}

    @app.get("/metrics", tags=["Operations"], dependencies=keyed, response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus' text format."""
        return PlainTextResponse(generate_latest(service.metrics.registry), media_type="text/plain; version=0.0.4")

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return explain(error).response()
