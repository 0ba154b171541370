"""The body of a request to /v1/chat/completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, Tag, model_validator

from modelyard.generation.options import MAX_LOGPROBS
from modelyard.pipelines.tools import MAX_TOOLS
from modelyard.server.bodies import Parameters, by_type, fault, only_type, text_parts
from modelyard.server.errors import ApiError
from modelyard.server.generation import Generation
from modelyard.server.turns import (
    ECHOED,
    Conversing,
    Function,
    JsonSchema,
    Names,
    ToolMode,
    Turn,
    earlier_call,
    template_role,
)


class TextPart(Parameters):
    type: Literal["text"]
    text: str


class CalledFunction(Parameters):
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, description=ECHOED)


class EarlierCall(Parameters):
    id: str
    type: Literal["function"] | None = None
    function: CalledFunction
    index: int | None = Field(None, description=ECHOED)


_Content = Annotated[
    list[TextPart],
    Field(fail_fast=True),
    BeforeValidator(text_parts("text"), json_schema_input_type=str | list[TextPart]),
]


class Message(Parameters):
    # Clients send the assistant's earlier messages back as they received them.
    neutral = {
        **dict.fromkeys(("audio", "function_call"), ()),
        **dict.fromkeys(("annotations", "images", "thinking_blocks"), ([],)),
        "refusal": ("",),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content | None = None
    name: str | None = None
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    parsed: Any = Field(None, description=ECHOED)
    provider_specific_fields: dict[str, Any] | None = Field(None, description=ECHOED)

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        owners = dict.fromkeys(("tool_calls", "reasoning", "reasoning_content"), "assistant") | {"tool_call_id": "tool"}
        for key, role in owners.items():
            if getattr(self, key) and self.role != role:
                raise fault(key, f"belongs only in a message with the role {role!r}.")
        if self.content is None and self.role != "assistant":
            raise fault("content")
        if self.tool_call_id is None and self.role == "tool":
            raise fault("tool_call_id")
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise fault("reasoning_content", "differs from 'reasoning'. Send one of them.")
        return self

    def for_template(self) -> dict[str, Any]:
        calls = [earlier_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
        }
        return {
            "role": template_role(self.role),
            "content": "".join(part.text for part in self.content or ()),
            **{key: value for key, value in optional.items() if value},
        }


class ChatTool(Parameters):
    type: Literal["function"]
    function: Function


class NamedFunction(Parameters):
    name: str


class NamedTool(Parameters):
    type: Literal["function"]
    function: NamedFunction


class ToolList(Parameters):
    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(min_length=1, max_length=MAX_TOOLS)


class AllowedTools(Parameters):
    type: Literal["allowed_tools"]
    allowed_tools: ToolList


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.json_schema is None and self.type == "json_schema":
            raise fault("json_schema")
        if self.json_schema is not None and self.type != "json_schema":
            raise fault("json_schema", "needs the type 'json_schema'.")
        return self


_Tools = Annotated[list[Annotated[ChatTool, only_type("function")]], Field(max_length=MAX_TOOLS)]
_ToolChoice = Annotated[
    Annotated[ToolMode, Tag("<text>")]
    | Annotated[NamedTool, Tag("<function>")]
    | Annotated[AllowedTools, Tag("<allowed_tools>")],
    by_type("should be 'none', 'auto', 'required', or have the type 'function' or 'allowed_tools'"),
]


class ChatRequest(Conversing, Generation):
    neutral = {
        **Conversing.neutral,
        **dict.fromkeys(("audio", "prediction", "web_search_options"), ()),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": ("medium",),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    response_format: ResponseFormat | None = None
    tools: _Tools | None = None
    tool_choice: _ToolChoice | None = None
    reasoning_effort: Literal["none"] | None = Field(None, description="Turns a reasoning model's thoughts off.")
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def turn(self) -> Turn:
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise ApiError("'max_tokens' and 'max_completion_tokens' disagree. Send one of them.", "max_tokens")
        length = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        form, choice = self.response_format, self.tool_choice
        return Turn(
            Names("messages", length, "response_format.json_schema.schema", "reasoning_effort", "function.parameters"),
            [message.for_template() for message in self.messages],
            None if self.tools is None else [tool.function for tool in self.tools],
            choice.model_dump(exclude_none=True) if isinstance(choice, Parameters) else choice,
            form.type if form else None,
            form.json_schema if form else None,
            may_think=self.reasoning_effort is None,
        )
