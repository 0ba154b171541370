"""/v1/models."""

from typing import Literal

from pydantic import BaseModel, Field

from modelyard.server.bodies import new_router
from modelyard.server.served import Served, TheService

router = new_router("OpenAI")


class ModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "modelyard"
    task: str | None = Field(description="OpenAI has no such key.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]


@router.get("/models")
async def list_models(service: TheService) -> ModelList:
    """The pipelines that this server has."""
    return ModelList(data=list(map(_entry, service.served.values())))


@router.get("/models/{model:path}")
async def retrieve_model(model: str, service: TheService) -> ModelEntry:
    """One of them."""
    return _entry(service.find(model))


def _entry(served: Served) -> ModelEntry:
    return ModelEntry(id=served.name, created=served.created, task=served.pipe.task)
