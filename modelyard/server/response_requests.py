"""The body of a request to /v1/responses."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, Tag, model_validator

from modelyard.pipelines.tools import MAX_TOOLS
from modelyard.server.bodies import Neutral, Parameters, by_type, fault, only_type, text_parts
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

_NAMES = Names("input", "max_output_tokens", "text.format.schema", "reasoning.effort", "parameters")
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_NO_STATE = "needs stored state, and this server keeps none. Send the whole conversation as 'input'"
_DIRECT: Neutral = {"caller": ({"type": "direct"},), "namespace": (), "async": (False,), "async_": (False,)}


class ItemPart(Parameters):
    neutral = dict.fromkeys(("annotations", "logprobs"), ([],))

    type: Literal["input_text", "output_text"]
    text: str
    parsed: Any = Field(None, description=ECHOED)


class Thought(Parameters):
    type: Literal["reasoning_text", "summary_text"]
    text: str


_Content = Annotated[
    list[ItemPart],
    Field(fail_fast=True),
    BeforeValidator(text_parts("input_text", "output_text"), json_schema_input_type=str | list[ItemPart]),
]


class _Item(Parameters):
    id: str | None = Field(None, description=ECHOED)
    status: str | None = Field(None, description=ECHOED)


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str | None = Field(None, description=ECHOED)


class CallItem(_Item):
    neutral = _DIRECT

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, description=ECHOED)


class CallOutputItem(_Item):
    neutral = _DIRECT

    type: Literal["function_call_output"]
    call_id: str
    output: _Content
    name: str | None = None


class ReasoningItem(_Item):
    neutral = {"encrypted_content": ("",)}

    type: Literal["reasoning"]
    content: Annotated[list[Thought], Field(fail_fast=True)] | None = None
    summary: Annotated[list[Thought], Field(fail_fast=True)] | None = None


def _not_a_reference(item: Any) -> Any:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ValueError(f"an item_reference {_NO_STATE}")
    return item


Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[CallItem, Tag("<function_call>")]
    | Annotated[CallOutputItem, Tag("<function_call_output>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")],
    by_type("only the types 'message', 'function_call', 'function_call_output' and 'reasoning' are supported"),
    BeforeValidator(_not_a_reference),
]
_Items = Annotated[list[Item], Field(min_length=1, fail_fast=True)]


class FunctionTool(Function):
    neutral = {"allowed_callers": (["direct"],), "async": (False,), "defer_loading": (False,), "output_schema": ()}

    type: Literal["function"]


class ChosenFunction(Parameters):
    type: Literal["function"]
    name: str

    def for_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name}}


class ChosenFunctions(Parameters):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ChosenFunction] = Field(min_length=1, max_length=MAX_TOOLS)

    def for_chat(self) -> dict[str, Any]:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.body is None and self.type == "json_schema":
            raise fault("schema")
        if self.body is not None and self.type != "json_schema":
            raise fault("schema", "needs the type 'json_schema'.")
        return self


class TextOptions(Parameters):
    neutral = {"verbosity": ("medium",)}

    format: TextFormat | None = None


class ReasoningOptions(Parameters):
    neutral = {
        **dict.fromkeys(("context", "generate_summary", "summary"), ("auto",)),
        "experimental": ({},),
        "mode": ("standard",),
    }

    effort: Literal["none"] | None = Field(None, description="Turns a reasoning model's thoughts off.")


_Tools = Annotated[list[Annotated[FunctionTool, only_type("function")]], Field(max_length=MAX_TOOLS)]
_ToolChoice = Annotated[
    Annotated[ToolMode, Tag("<text>")]
    | Annotated[ChosenFunction, Tag("<function>")]
    | Annotated[ChosenFunctions, Tag("<allowed_tools>")],
    by_type("should be 'none', 'auto', 'required', or have the type 'function' or 'allowed_tools'"),
]


class ResponseRequest(Conversing):
    neutral: ClassVar[Neutral] = {
        **Conversing.neutral,
        **dict.fromkeys((*_STATEFUL, "access_programs", "background_options", "image", "storage_routing"), ()),
        "background": (False,),
        "context_management": ([],),
        "include": ([], ["reasoning.encrypted_content"]),  # thoughts come in the clear, and can be sent back so
        "max_tool_calls": (),
        "top_logprobs": (0,),
    }

    input: Annotated[
        _Items,
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | _Items,
        ),
    ]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    text: TextOptions | None = None
    tools: _Tools | None = None
    tool_choice: _ToolChoice | None = None
    reasoning: ReasoningOptions | None = None
    truncation: Literal["auto", "disabled"] | None = Field(None, description="`auto` cuts a long prompt's start.")
    store: bool | None = Field(None, description="Nothing is stored, and the answer's `store` is false to say so.")

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, given: Any) -> Any:
        for key in _STATEFUL if isinstance(given, dict) else ():
            if given.get(key):
                raise fault(key, f"{_NO_STATE}, and leave it out.")
        return given

    def turn(self) -> Turn:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        form, choice = self.text.format if self.text else None, self.tool_choice
        return Turn(
            _NAMES,
            system + _messages(self.input),
            None if self.tools is None else list(self.tools),
            choice.for_chat() if isinstance(choice, Parameters) else choice,
            form.type if form else None,
            form,
            may_think=not (self.reasoning and self.reasoning.effort),
        )


def _messages(items: Sequence[Item]) -> list[dict[str, Any]]:
    """The thoughts, the text and the calls of one turn are separate items, and a template wants them as one message."""
    messages: list[dict[str, Any]] = []

    def assistant(*unless_it_has: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                thoughts = "\n\n".join(part.text for part in item.content or item.summary or ())
                assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = thoughts
            case CallItem():
                assistant().setdefault("tool_calls", []).append(earlier_call(item.call_id, item.name, item.arguments))
            case CallOutputItem():
                named = {"name": item.name} if item.name else {}
                messages.append({"role": "tool", "content": _text(item.output), "tool_call_id": item.call_id, **named})
            case MessageItem(role="assistant"):
                assistant("content")["content"] = _text(item.content)
            case MessageItem():
                messages.append({"role": template_role(item.role), "content": _text(item.content)})
    return messages


def _text(parts: Sequence[ItemPart]) -> str:
    return "".join(part.text for part in parts)
