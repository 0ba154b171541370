"""A response as it is put together from a pipeline's chunks, and the events that tell each step."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from modelyard.server.choices import TRUNCATED, Result, new_id
from modelyard.server.errors import ApiError
from modelyard.server.growth import Growth, Piece
from modelyard.server.response_requests import ResponseRequest
from modelyard.server.served import Served

Event = dict[str, Any]
Status = Literal["in_progress", "completed", "incomplete"]

_REPEATED = {
    *("instructions", "max_output_tokens", "metadata", "temperature", "top_p"),
    *("parallel_tool_calls", "text", "tool_choice", "tools"),
}


class OutputText(BaseModel):
    type: Literal["output_text"] = "output_text"
    text: str = ""
    annotations: tuple[()] = ()
    logprobs: tuple[()] = ()


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"] = "reasoning_text"
    text: str = ""


class OutputMessage(BaseModel):
    type: Literal["message"] = "message"
    id: str
    status: Status = "in_progress"
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = []


class OutputReasoning(BaseModel):
    type: Literal["reasoning"] = "reasoning"
    id: str
    status: Status = "in_progress"
    summary: tuple[()] = ()
    content: list[ReasoningText] = []


class OutputCall(BaseModel):
    type: Literal["function_call"] = "function_call"
    id: str
    status: Status = "in_progress"
    call_id: str
    name: str
    arguments: str = ""


class InputDetails(BaseModel):
    cached_tokens: int = 0
    cache_write_tokens: int = 0


class OutputDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputDetails = InputDetails()
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class ModelResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status | Literal["failed"] = "in_progress"
    output: list[OutputReasoning | OutputMessage | OutputCall] = []
    usage: ResponseUsage | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    store: bool = False
    truncated: bool = Field(False, description=TRUNCATED)

    # As the request had them.
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: dict[str, Any] | None = None
    temperature: float | None = None
    top_p: float | None = None
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {"format": {"type": "text"}}
    tool_choice: str | dict[str, Any] = "auto"
    tools: list[dict[str, Any]] = []


class ResponseWriter:
    """The last item of the `response`'s output is the one that grows."""

    def __init__(self, request: ResponseRequest, served: Served) -> None:
        repeated = request.model_dump(include=_REPEATED, exclude_none=True, by_alias=True)
        self.response = ModelResponse(id=new_id("resp_"), created_at=int(time.time()), model=served.name, **repeated)
        self.started = False
        self._tokenizer = served.tokenizer
        self._growth = Growth()
        self._part: str | int | None = None
        self._numbers = itertools.count()

    def take(self, chunk: Result) -> Iterator[Event]:
        if not self.started:
            self.started = True
            yield self._event("response.created", response=self.response)
            yield self._event("response.in_progress", response=self.response)
        for piece in self._growth.pieces(chunk):
            if piece.part != self._part:
                yield from self._close("completed")
                yield from self._open(piece)
            if piece.text:
                yield self._extend(piece.text)
        if chunk.get("finish_reason"):
            yield from self._finish(chunk)

    def fail(self, error: ApiError) -> Iterator[Event]:
        """Clients read the error either at the top of its event or under `error`."""
        problem = error.body.error
        self.response.status = "failed"
        code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        self.response.error = {"code": code, "message": problem.message}
        yield self._event("error", **problem.model_dump(exclude={"type"}), error=problem)
        yield self._event("response.failed", response=self.response)

    def _open(self, piece: Piece) -> Iterator[Event]:
        item: OutputReasoning | OutputMessage | OutputCall
        if piece.opens:
            item = OutputCall(id=new_id("fc_"), call_id=piece.opens["id"], name=piece.opens["name"])
        else:
            item = OutputMessage(id=new_id("msg_")) if piece.part == "answer" else OutputReasoning(id=new_id("rs_"))
        self._part = piece.part
        self.response.output.append(item)
        yield self._event("response.output_item.added", output_index=len(self.response.output) - 1, item=item)
        if isinstance(item, OutputMessage):
            item.content = [OutputText()]
        elif isinstance(item, OutputReasoning):
            item.content = [ReasoningText()]
        if not isinstance(item, OutputCall):
            yield self._within("content_part.added", content_index=0, part=item.content[0])

    def _extend(self, text: str) -> Event:
        item = self.response.output[-1]
        if isinstance(item, OutputCall):
            item.arguments += text
            return self._within("function_call_arguments.delta", delta=text)
        item.content[0].text += text
        return self._of_text(item.content[0], "delta", delta=text)

    def _close(self, status: Status) -> Iterator[Event]:
        if not self.response.output:
            return
        item = self.response.output[-1]
        item.status = status
        if isinstance(item, OutputCall):
            yield self._within("function_call_arguments.done", name=item.name, arguments=item.arguments)
        else:
            yield self._of_text(item.content[0], "done", text=item.content[0].text)
            yield self._within("content_part.done", content_index=0, part=item.content[0])
        yield self._event("response.output_item.done", output_index=len(self.response.output) - 1, item=item)

    def _finish(self, result: Result) -> Iterator[Event]:
        response, cut = self.response, result["finish_reason"] == "length"
        if not cut and self._part in (None, "reasoning"):  # an empty answer is still an answer
            yield from self._close("completed")
            yield from self._open(Piece("answer", ""))
        broken = any(call["arguments"] is None for call in result.get("tool_calls", ()))
        yield from self._close("incomplete" if cut or broken else "completed")

        read, written = result["usage"]["prompt_tokens"], result["usage"]["completion_tokens"]
        thoughts = result.get("reasoning")
        thought = len(self._tokenizer.encode(thoughts, add_special_tokens=False)) if thoughts and self._tokenizer else 0
        response.usage = ResponseUsage(
            input_tokens=read,
            output_tokens=written,
            output_tokens_details=OutputDetails(reasoning_tokens=min(thought, written)),
            total_tokens=read + written,
        )
        response.status = "incomplete" if cut else "completed"
        response.incomplete_details = {"reason": "max_output_tokens"} if cut else None
        response.truncated = bool(result.get("truncated"))
        yield self._event(f"response.{response.status}", response=response)

    def _of_text(self, part: OutputText | ReasoningText, step: str, **fields: Any) -> Event:
        scores: dict[str, Any] = {"logprobs": []} if isinstance(part, OutputText) else {}
        return self._within(f"{part.type}.{step}", content_index=0, **fields, **scores)

    def _within(self, kind: str, **fields: Any) -> Event:
        output = self.response.output
        return self._event(f"response.{kind}", item_id=output[-1].id, output_index=len(output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        """It holds copies, since the response goes on changing."""
        copies = {key: value.model_dump() if isinstance(value, BaseModel) else value for key, value in fields.items()}
        return {"type": kind, "sequence_number": next(self._numbers), **copies}
