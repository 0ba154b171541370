"""/v1/responses, without the parts that need stored state."""

from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from modelyard.server.bodies import json_response, new_router
from modelyard.server.choices import Choices
from modelyard.server.errors import ApiError, explain
from modelyard.server.events import ALSO_STREAMS, NamedEventStream
from modelyard.server.generation import with_effect
from modelyard.server.response_output import Event, ModelResponse, ResponseWriter
from modelyard.server.response_requests import ResponseRequest
from modelyard.server.served import TheService
from modelyard.server.turns import ask

router = new_router("OpenAI")


@router.post("/responses", response_model=ModelResponse, responses=ALSO_STREAMS)
async def create_response(request: ResponseRequest, service: TheService) -> Response:
    """Answer a conversation, which each request carries whole."""
    served = service.find(request.model, "chat")
    cutting = with_effect({"truncation": request.truncation and request.truncation == "auto"}, served)
    choices, writer = ask(service, request, request.turn(), cutting), ResponseWriter(request, served)
    if request.stream:
        return await NamedEventStream.start(_events(choices, writer))
    [result] = await choices.results()
    deque(writer.take(result), maxlen=0)
    return json_response(writer.response)


@router.api_route("/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
async def refuse_stored_response(rest: str) -> Response:
    raise ApiError("This server stores no responses. Of that API, it has only POST /v1/responses.", status=404)


async def _events(choices: Choices, writer: ResponseWriter) -> AsyncGenerator[Event]:
    try:
        async with aclosing(choices.chunks(whole=False)) as chunks:
            async for _, chunk in chunks:
                for event in writer.take(chunk):
                    yield event
    except Exception as error:
        if not writer.started:
            raise
        for event in writer.fail(explain(error)):
            yield event
