"""/v1/embeddings."""

import asyncio
import base64
import functools
from typing import Any, Literal, NamedTuple

import numpy as np
from fastapi import Response
from pydantic import BaseModel, Field, PositiveInt

from modelyard.errors import ModelyardError
from modelyard.graphs.graph import Array
from modelyard.models.sentence_head import normalize
from modelyard.server import bounds
from modelyard.server.batcher import Batcher
from modelyard.server.bodies import Parameters, Texts, json_response, new_router
from modelyard.server.errors import ApiError, naming
from modelyard.server.metrics import Metrics
from modelyard.server.served import Served, TheService

router = new_router("OpenAI")


class EmbeddingRequest(Parameters):
    model: str
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = Field(None, description="Keep the first so many, and scale them to length 1.")
    user: str | None = Field(None, description="A label. It changes nothing, and is not kept.")


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str
    truncated: bool = Field(description="Whether the model's own settings cut the text. OpenAI has no such key.")


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embeddings(BaseModel):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class _Embedded(NamedTuple):
    vector: Array
    truncated: bool
    tokens: int


@router.post("/embeddings", response_model=Embeddings)
async def create_embeddings(request: EmbeddingRequest, service: TheService) -> Response:
    """A vector for each text. Texts of concurrent requests share batches."""
    served = service.find(request.model, "embeddings")
    bounds.check_texts(request.input, service.limits, "input")
    served.batcher = served.batcher or Batcher(functools.partial(_embed, served, service.metrics))
    with naming("input"):
        served.confinement.screen(request.input)
        results = await served.batcher(request.input)
        for index, result in enumerate(results):
            if isinstance(result, ModelyardError):
                result.index = index  # it counted from the start of the shared batch
            if isinstance(result, Exception):
                raise result
    if (request.dimensions or 0) > (width := len(results[0].vector)):
        raise ApiError(f"'dimensions' is {request.dimensions:,}, and this model's vectors have {width}.", "dimensions")
    tokens = sum(result.tokens for result in results)
    served.count_tokens("prompt", tokens)
    return await asyncio.to_thread(_respond, request, results, tokens)


async def _embed(served: Served, metrics: Metrics, texts: list[str]) -> list[Any]:
    def work() -> list[Any]:
        pipe = served.pipe
        results = pipe(texts, on_error="return")
        options = pipe._plan({}).preprocess
        for index, (text, result) in enumerate(zip(texts, results, strict=True)):
            if not isinstance(result, ModelyardError):
                tokens = sum(map(len, getattr(pipe.preprocess(text, **options), "rows", ())))
                results[index] = _Embedded(np.ravel(result["text_embedding"]), result.get("truncated", False), tokens)
        return list(results)

    metrics.batches.labels(served.name).observe(len(texts))
    return await served.run(work)


def _respond(request: EmbeddingRequest, results: list[_Embedded], tokens: int) -> Response:
    data = []
    for index, (vector, truncated, _) in enumerate(results):
        vector = (normalize(vector[: request.dimensions]) if request.dimensions else vector).astype("<f4")
        encoded = (
            base64.b64encode(vector.tobytes()).decode() if request.encoding_format == "base64" else vector.tolist()
        )
        data.append(Embedding(index=index, embedding=encoded, truncated=truncated))
    usage = EmbeddingUsage(prompt_tokens=tokens, total_tokens=tokens)
    return json_response(Embeddings(model=request.model, data=data, usage=usage))
