"""/v1/chat/completions."""

import asyncio
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, Field

from modelyard.server.bodies import json_response, new_router
from modelyard.server.chat_requests import ChatRequest
from modelyard.server.choices import Answer, Result
from modelyard.server.errors import ApiError
from modelyard.server.events import ALSO_STREAMS, EventStream
from modelyard.server.growth import Growth, Piece
from modelyard.server.logprobs import ChatLogprobs, for_chat
from modelyard.server.served import TheService
from modelyard.server.turns import ask

router = new_router("OpenAI")

FinishReason = Literal["stop", "length", "tool_calls"]


class Invocation(BaseModel):
    name: str
    arguments: str


class Call(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: Invocation


class Reply(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    refusal: None = None
    tool_calls: list[Call] | None
    reasoning: str | None
    reasoning_content: str | None = Field(description="The same as `reasoning`, for clients that know this name.")


class ChatChoice(BaseModel):
    index: int
    message: Reply
    finish_reason: FinishReason
    logprobs: ChatLogprobs | None


class ChatCompletion(Answer):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


@router.post("/chat/completions", response_model=ChatCompletion, responses=ALSO_STREAMS)
async def create_chat_completion(request: ChatRequest, service: TheService) -> Response:
    """Answer a conversation, through the model's own chat template."""
    if request.top_logprobs and not request.logprobs:
        raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    scored = bool(request.logprobs)
    choices = ask(service, request, request.turn(), {"logprobs": request.top_logprobs or 0} if scored else {})
    heading = choices.heading("chatcmpl-")
    if request.stream:
        return await EventStream.start(choices.events({**heading, "object": "chat.completion.chunk"}, _Deltas(scored)))
    results = await choices.results()

    def answer() -> Response:
        each = [_choice(index, result, scored) for index, result in enumerate(results)]
        return json_response(ChatCompletion(**heading, choices=each, **choices.totals))

    return await asyncio.to_thread(answer) if scored else answer()


def _choice(index: int, result: Result, scored: bool) -> ChatChoice:
    calls = [
        Call(id=call["id"], function=Invocation(name=call["name"], arguments=call["arguments_text"]))
        for call in result.get("tool_calls", ())
    ]
    answer, thoughts = result.get("answer", result["text"]), result.get("reasoning") or None
    reply = Reply(
        content=None if calls and not answer else answer,
        tool_calls=calls or None,
        reasoning=thoughts,
        reasoning_content=thoughts,
    )
    logprobs = for_chat(result["logprobs"]) if scored else None
    return ChatChoice(index=index, message=reply, finish_reason=_finish_reason(result), logprobs=logprobs)


def _finish_reason(result: Result) -> FinishReason:
    """A client runs the calls when it sees `tool_calls`, so each of them must then be whole."""
    if result["finish_reason"] == "length":
        return "length"
    calls = result.get("tool_calls")
    return "tool_calls" if calls and all(call["arguments"] is not None for call in calls) else "stop"


class _Deltas:
    """A choice opens with its role, and closes with an empty delta that has the finish reason."""

    def __init__(self, scored: bool) -> None:
        self._scored = scored
        self._growths: dict[int, Growth] = {}

    def __call__(self, index: int, chunk: Result) -> list[dict[str, Any]]:
        deltas: list[dict[str, Any]] = [] if index in self._growths else [{"role": "assistant", "content": ""}]
        growth = self._growths.setdefault(index, Growth())
        added = list(map(_delta, growth.pieces(chunk)))
        entries = growth.logprobs(chunk) if self._scored else []
        deltas += added or ([{}] if entries else [])  # a token, such as a marker, may add no text
        events: list[dict[str, Any]] = [{"delta": delta, "finish_reason": None} for delta in deltas]
        if entries:
            events[-1]["logprobs"] = for_chat(entries)
        if chunk.get("finish_reason"):
            events.append({"delta": {}, "finish_reason": _finish_reason(chunk)})
        return events


def _delta(piece: Piece) -> dict[str, Any]:
    if piece.part == "reasoning":
        return {"reasoning": piece.text, "reasoning_content": piece.text}
    if piece.part == "answer":
        return {"content": piece.text}
    call: dict[str, Any] = {"function": {"arguments": piece.text}}
    if piece.opens:
        call = Call(id=piece.opens["id"], function=Invocation(name=piece.opens["name"], arguments="")).model_dump()
    return {"tool_calls": [{"index": piece.part, **call}]}
