"""What chat completions and responses share: asking a chat model for its next turn."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from modelyard.pipelines.constraints import FORMS
from modelyard.server import bounds
from modelyard.server.bodies import Neutral, Parameters, strings, to_json
from modelyard.server.choices import Choices, Result
from modelyard.server.errors import ApiError
from modelyard.server.generation import LABEL, Sampling, with_effect
from modelyard.server.served import Served, Service
from modelyard.server.visits import VISIT

ECHOED = "Clients send it back with an earlier answer. It changes nothing."
ALWAYS_STRICT = "The schema is enforced, whatever this says."

ToolMode = Literal["none", "auto", "required"]


class Function(Parameters):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description=ALWAYS_STRICT)


class JsonSchema(Parameters):
    name: str | None = Field(None, description=LABEL)
    description: str | None = Field(None, description=LABEL)
    body: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description=ALWAYS_STRICT)


class Names(NamedTuple):
    """A route's parameters, for its errors."""

    messages: str
    length: str
    schema: str
    effort: str
    arguments: str  # a tool's schema, within the tool


class Turn(NamedTuple):
    """A request, apart from how its route spells it."""

    names: Names
    messages: list[dict[str, Any]]
    functions: list[Function] | None
    tool_choice: ToolMode | dict[str, Any] | None  # as chat completions have it
    form: Literal["text", "json_object", "json_schema"] | None
    schema: JsonSchema | None
    may_think: bool


class Conversing(Sampling):
    neutral: ClassVar[Neutral] = {
        **dict.fromkeys(("moderation", "prompt_cache_options", "prompt_cache_retention"), ()),
        "service_tier": ("auto", "default"),
    }

    parallel_tool_calls: bool | None = None
    metadata: dict[str, Any] | None = Field(None, description=LABEL)
    prompt_cache_key: str | None = Field(None, description=LABEL)
    safety_identifier: str | None = Field(None, description=LABEL)
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Variables for the model's chat template.")


def template_role(role: str) -> str:
    """`developer` is OpenAI's newer name for `system`, which is the one that templates know."""
    return "system" if role == "developer" else role


def earlier_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def ask(service: Service, request: Conversing, turn: Turn, more: Mapping[str, Any]) -> Choices:
    """`more` are the options that only this route has."""
    served, limits, names = service.find(request.model, "chat"), service.limits, turn.names
    options = {**_tool_options(served, request, turn), **_form_options(served, turn)}
    _check_size(request, turn, options, limits)
    VISIT.get().reserve(request.choices)
    options |= {
        **served.default_length(limits, to_the_end=True),
        **request.options(served, limits, names.length),
        **_template_options(served, request, turn),
        **({"return_full_text": False} if served.defaults.get("return_full_text") else {}),
        **more,
    }
    culprits = {
        f"The schema of the tool {function.name!r}": f"tools[{place}].{names.arguments}"
        for place, function in enumerate(turn.functions or ())
    }
    culprits |= {"schema ": names.schema, "tool_choice": "tool_choice"}
    culprits |= dict.fromkeys(("tools ", "Two tools", "Give tools"), "tools")

    def refuse_thoughts(index: int, result: Result) -> Result:
        if result.get("reasoning") and not turn.may_think:
            raise ApiError(
                f"This model's template cannot turn reasoning off. Leave '{names.effort}' out.", names.effort
            )
        return result

    return Choices(served, request, [turn.messages], options, names.messages, culprits, refuse_thoughts)


def _tool_options(served: Served, request: Conversing, turn: Turn) -> dict[str, Any]:
    keys = {"name", "description", "parameters"}
    functions = [each.model_dump(include=keys, exclude_none=True) for each in turn.functions or ()]
    tools = [{"type": "function", "function": function} for function in functions]
    options = {} if turn.functions is None else with_effect({"tools": tools}, served)
    if tools or "tools" in served.defaults or turn.tool_choice not in (None, "none", "auto"):
        choice = {"tool_choice": turn.tool_choice, "parallel_tool_calls": request.parallel_tool_calls}
        options |= {key: value for key, value in choice.items() if value is not None}
    return options


def _form_options(served: Served, turn: Turn) -> dict[str, Any]:
    if turn.form in (None, "text"):
        return {form: None for form in FORMS if turn.form and form in served.defaults}
    return {"schema": {"type": "object"} if turn.schema is None or turn.schema.body is None else turn.schema.body}


def _template_options(served: Served, request: Conversing, turn: Turn) -> dict[str, Any]:
    variables = request.chat_template_kwargs
    if not turn.may_think and served.takes("chat_template_kwargs"):
        variables = served.defaults.get("chat_template_kwargs") if variables is None else variables
        variables = {**(variables or {}), "enable_thinking": False}
    return {} if variables is None else {"chat_template_kwargs": variables}


def _check_size(request: Conversing, turn: Turn, options: Mapping[str, Any], limits: bounds.Limits) -> None:
    """Tools and a schema count as JSON, on their own and then as a part of the conversation."""
    names = turn.names
    bounds.check_sequences(request.choices, limits, "n")
    bounds.check_size(request.chat_template_kwargs, "chat_template_kwargs")
    calls = [call for message in turn.messages for call in message.get("tool_calls", ())]
    bounds.check_count(len(turn.messages) + len(calls), limits, names.messages)
    parts = strings([[value for key, value in message.items() if key != "role"] for message in turn.messages])
    for option, param in (("tools", "tools"), ("tool_choice", "tool_choice"), ("schema", names.schema)):
        if options.get(option):
            parts.append(to_json(options[option]).decode())
            bounds.check_characters(parts[-1:], limits, param)
    bounds.check_characters(parts + strings(request.chat_template_kwargs), limits, names.messages)
