"""/v1/completions."""

from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel

from modelyard.server import bounds
from modelyard.server.bodies import Texts, json_response, new_router
from modelyard.server.choices import Answer, Choices, FinishReason, Generation
from modelyard.server.errors import ApiError
from modelyard.server.events import ALSO_STREAMS, EventStream
from modelyard.server.served import TheService

router = new_router("OpenAI")


class CompletionRequest(Generation):
    neutral = {**Generation.neutral, "best_of": (1,), "logprobs": (), "suffix": ("",)}

    prompt: Texts
    echo: bool | None = None


class CompletionChoice(BaseModel):
    index: int
    text: str
    finish_reason: FinishReason
    logprobs: None = None


class Completion(Answer):
    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


@router.post("/completions", response_model=Completion, responses=ALSO_STREAMS)
async def create_completion(request: CompletionRequest, service: TheService) -> Response:
    """Continue one prompt, or several."""
    served, limits = service.find(request.model, "completions"), service.limits
    bounds.check_sequences(len(request.prompt) * (request.n or 1), limits, "n" if request.n else "prompt")
    bounds.check_texts(request.prompt, limits, "prompt")
    options = {**served.default_length(limits), **request.options(limits)}
    if served.takes("return_full_text") and request.echo is not None:
        options["return_full_text"] = request.echo
    elif request.echo:
        raise ApiError("'echo' does not apply to an encoder-decoder, whose text does not continue the prompt.", "echo")

    choices = Choices(served, request, request.prompt, options, "prompt")
    heading = choices.heading("cmpl")
    if request.stream:
        return await EventStream.start(choices.events({**heading, "object": "text_completion"}, _piece))
    return json_response(Completion(**heading, **await choices.collect(lambda text: {"text": text})))


def _piece(index: int, text: str, end: FinishReason | None) -> list[dict[str, Any]]:
    return [{"text": text, "finish_reason": end}]
