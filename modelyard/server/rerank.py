"""/v1/rerank and /v2/rerank, as Cohere's clients call them."""

import secrets
from typing import Annotated, Any

from fastapi import Response
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from modelyard.server import bounds
from modelyard.server.bodies import Parameters, json_response, new_router
from modelyard.server.errors import naming
from modelyard.server.served import TheService, only

router = new_router("Cohere", prefix="")


class Document(Parameters):
    text: str


def _as_document(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


_Given = Annotated[Document, BeforeValidator(_as_document, json_schema_input_type=str | Document)]


class RerankRequest(Parameters):
    neutral = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,), "priority": (0,)}

    model: str | None = Field(None, description="It may be left out if the server has one ranker.")
    query: str
    documents: Annotated[list[_Given], Field(min_length=1, fail_fast=True)]
    top_n: PositiveInt | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: PositiveInt | None = None


class RerankResult(BaseModel):
    index: int
    relevance_score: float = Field(description="The sigmoid of the model's logit, from 0 to 1.")
    document: Document | None = None


class Reranked(BaseModel):
    id: str
    model: str
    results: list[RerankResult]
    truncated: bool = Field(description="Whether a text was cut to the model's limit. Cohere has no such key.")


@router.post("/v1/rerank", response_model=Reranked)
@router.post("/v2/rerank", response_model=Reranked)
async def rerank(request: RerankRequest, service: TheService) -> Response:
    """Order documents by how well they answer a query, the best first."""
    rankers = [name for name, served in service.served.items() if "rerank" in served.task.routes]
    served = service.find(request.model or (rankers[0] if len(rankers) == 1 else ""), "rerank")
    texts = [each.text for each in request.documents]
    bounds.check_texts([request.query], service.limits, "query")
    bounds.check_texts(texts, service.limits, "documents")
    options: dict[str, Any] = {"function_to_apply": "sigmoid", "on_error": "raise"}
    options |= {"max_text_tokens": request.max_tokens_per_doc} if request.max_tokens_per_doc else {}
    with naming("documents"):
        result = await only(served.call({"source_sentence": request.query, "sentences_to_compare": texts}, options))

    scores = result["scores"]
    results = [
        RerankResult(
            index=index,
            relevance_score=scores[index],
            document=Document(text=texts[index]) if request.return_documents else None,
        )
        for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: request.top_n]
    ]
    body = Reranked(
        id=secrets.token_hex(16), model=served.name, results=results, truncated=bool(result.get("truncated"))
    )
    return json_response(body.model_dump(exclude_none=True))
