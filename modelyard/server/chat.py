"""/v1/chat/completions."""

from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from modelyard.server import bounds
from modelyard.server.bodies import Parameters, json_response, new_router, strings
from modelyard.server.choices import Answer, Choices, FinishReason, Generation
from modelyard.server.errors import ApiError
from modelyard.server.events import ALSO_STREAMS, EventStream
from modelyard.server.served import TheService

router = new_router("OpenAI")

_LABEL = "A label. It changes nothing, and is not kept."


class TextPart(Parameters):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if isinstance(content, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in content):
        raise ValueError("only parts of the type 'text' are supported")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Parameters):
    # Clients send the assistant's earlier messages back as they received them.
    neutral = {
        **dict.fromkeys(("audio", "function_call", "parsed", "refusal"), ()),
        **dict.fromkeys(("annotations", "tool_calls"), ([],)),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])
    ]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        """`developer` is OpenAI's newer name for `system`, which is the one that templates know."""
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "".join(part.text for part in self.content), **named}


class ChatRequest(Generation):
    neutral = {
        **Generation.neutral,
        **dict.fromkeys(("audio", "moderation", "prediction", "reasoning_effort", "web_search_options"), ()),
        **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention"), ()),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "logprobs": (False,),
        "modalities": (["text"],),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "top_logprobs": (0,),
        "verbosity": ("medium",),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: PositiveInt | None = None
    metadata: dict[str, Any] | None = Field(None, description=_LABEL)
    prompt_cache_key: str | None = Field(None, description=_LABEL)
    safety_identifier: str | None = Field(None, description=_LABEL)
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Variables for the model's chat template.")


class Reply(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None


class ChatChoice(BaseModel):
    index: int
    message: Reply
    finish_reason: FinishReason
    logprobs: None = None


class ChatCompletion(Answer):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


@router.post("/chat/completions", response_model=ChatCompletion, responses=ALSO_STREAMS)
async def create_chat_completion(request: ChatRequest, service: TheService) -> Response:
    """Answer a conversation, through the model's own chat template."""
    served, limits = service.find(request.model, "chat"), service.limits
    if request.max_completion_tokens and request.max_tokens not in (None, request.max_completion_tokens):
        raise ApiError("'max_tokens' and 'max_completion_tokens' disagree. Send one of them.", "max_tokens")
    bounds.check_sequences(request.n or 1, limits, "n")
    bounds.check_size(request.chat_template_kwargs, "chat_template_kwargs")
    messages = [message.for_template() for message in request.messages]
    contents = [message["content"] for message in messages]
    bounds.check_texts(contents, limits, "messages")
    bounds.check_characters(contents + strings(request.chat_template_kwargs), limits, "messages")
    options = {
        **served.default_length(limits, to_the_end=True),
        **request.options(limits, "max_completion_tokens" if request.max_completion_tokens else "max_tokens"),
        **request.model_dump(include={"chat_template_kwargs"}, exclude_none=True),
        **({"return_full_text": False} if served.defaults.get("return_full_text") else {}),
    }

    choices = Choices(served, request, [messages], options, "messages")
    heading = choices.heading("chatcmpl")
    if request.stream:
        return await EventStream.start(choices.events({**heading, "object": "chat.completion.chunk"}, _Deltas()))
    answer = await choices.collect(lambda text: {"message": Reply(content=text)})
    return json_response(ChatCompletion(**heading, **answer))


class _Deltas:
    """A choice opens with its role, and closes with an empty delta that has the finish reason."""

    def __init__(self) -> None:
        self._opened: set[int] = set()

    def __call__(self, index: int, text: str, end: FinishReason | None) -> list[dict[str, Any]]:
        deltas = [] if index in self._opened else [{"role": "assistant", "content": ""}]
        deltas += [{"content": text}] if text else []
        self._opened.add(index)
        closing: list[dict[str, Any]] = [{"delta": {}, "finish_reason": end}] if end else []
        return [*({"delta": delta, "finish_reason": None} for delta in deltas), *closing]
