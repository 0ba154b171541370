"""Tools in OpenAI's shape: their options, their place in a conversation, and the grammar of calls to them."""

import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field

from modelyard.config import Record
from modelyard.errors import ConfigError, InputError, suggest
from modelyard.preprocessors.text.grammars import ANY_TEXT, Lark
from modelyard.preprocessors.text.tool_formats import ToolFormat

MAX_TOOLS = 128

_INSTRUCTIONS = """You can call these tools, which are given as JSON:
{tools}

To call one, write:
<tool_call>
{{"name": <the tool's name>, "arguments": <a JSON object>}}
</tool_call>"""


class Function(Record):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # arguments always obey the schema

    @property
    def arguments_schema(self) -> dict[str, Any]:
        return {"type": "object", **(self.parameters or {"properties": {}})}


class Tool(Record):
    type: Literal["function"] = "function"
    function: Function


class Offer(NamedTuple):
    """The tools that may be called in this turn."""

    schemas: dict[str, dict[str, Any]]
    required: bool
    parallel: bool
    format: ToolFormat
    amid_text: bool = True  # if the answer has a form, calls come only in its place

    def grammar(self, lark: Lark, answer: str | None) -> str:
        """`answer` is the form of an answer without calls, if it has one."""
        form = self.format
        arguments = {
            name: form.arguments(lark, schema, f"The schema of the tool {name!r}")
            for name, schema in self.schemas.items()
        }

        def call(lead: str, literal: Callable[[str], str] = lark.literal) -> str:
            each = (f"{literal(lead + name + form.middle)} {rest}" for name, rest in arguments.items())
            return f"({' | '.join(each)}) {lark.literal(form.last)}"

        more = f"({call(form.again)})* " * self.parallel if form.again else ""
        rest = more + lark.literal(form.closing)
        if self.required:
            return f"{call(form.opening + form.first)} {rest}"
        if answer is not None:
            return f"({answer} | {call(form.opening + form.first, lark.like_json)} {rest})"
        if form.follows_text:
            return f"({ANY_TEXT} | {lark.until(form.opening)} {call(form.first)} {rest})"
        return f"({lark.text_without_start(form.opening)} | {call(form.opening + form.first)} {rest})"


def offer(tools: Sequence[Tool], choice: Any, parallel: bool, format: ToolFormat) -> Offer:
    schemas = {tool.function.name: tool.function.arguments_schema for tool in tools}
    if len(schemas) < len(tools):
        raise ConfigError("Two tools have the same name.")
    if others := [name for name, schema in schemas.items() if schema["type"] != "object"]:
        raise ConfigError(f"The schema of the tool {others[0]!r} should have the type 'object'.")
    match choice:
        case "auto" | "required":
            return Offer(schemas, choice == "required", parallel, format)
        case {"function": {"name": str(name)}}:
            names, required, parallel = [name], True, False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as listed}}:
            names, required = [_name_of(each) for each in listed], mode == "required"
        case _:
            raise ConfigError(
                'tool_choice is "none", "auto", "required", or {"type": "function", "function": {"name": ...}}.'
            )
    if unknown := [name for name in names if name not in schemas]:
        raise ConfigError(f"tool_choice names {unknown[0]!r}, which is not a tool. {suggest(unknown[0], schemas)}")
    return Offer({name: schemas[name] for name in names}, required, parallel, format)


def for_template(messages: Sequence[Any]) -> list[Any]:
    """Templates want a call's arguments as a mapping, and Mistral's wants ids of nine letters and digits."""
    converted = []
    for message in messages:
        if isinstance(message, Mapping) and isinstance(calls := message.get("tool_calls"), list | tuple):
            message = {**message, "content": message.get("content") or "", "tool_calls": list(map(_call, calls))}
            if not calls:
                del message["tool_calls"]
        elif isinstance(message, Mapping) and "tool_call_id" in message:
            message = {**message, "tool_call_id": _short_id(message["tool_call_id"])}
        converted.append(message)
    return converted


def as_text(messages: Sequence[Any], tools: Sequence[Mapping[str, Any]]) -> list[Any]:
    """For a template that knows no tools: the tools, the calls and their results become ordinary messages."""
    written: list[Any] = []
    for message in messages:
        match message:
            case {"tool_calls": [*calls], "content": str(content), **rest}:
                calls = [
                    f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls
                ]
                written.append({**rest, "content": "\n".join(filter(None, [content, *calls]))})
            case {"role": "tool", "content": str(content)}:
                content = content.replace("</tool_response>", r"<\/tool_response>")  # a result cannot end itself
                written.append({"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"})
            case _:
                written.append(message)
    if not tools:
        return written
    listing = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    match written[0]:
        case {"role": "system", "content": str(content)}:
            return [{"role": "system", "content": f"{content}\n\n{listing}"}, *written[1:]]
    return [{"role": "system", "content": listing}, *written]


def _call(call: Any) -> dict[str, Any]:
    """From OpenAI's shape, or from that of a result's `tool_calls`."""
    match call:
        case {"function": {"name": str(name), **function}} | {"name": str(name), **function}:
            arguments = function.get("arguments") or {}
        case _:
            raise InputError("Each of a message's tool_calls needs a name.")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise InputError(f"The arguments of the earlier call to {name!r} are not JSON.") from None
    named = {"id": _short_id(call["id"])} if "id" in call else {}
    return {**named, "type": "function", "function": {"name": name, "arguments": arguments}}


def _short_id(id: Any) -> str:
    return str(id) if re.fullmatch("[A-Za-z0-9]{9}", str(id)) else f"c{zlib.crc32(ascii(id).encode()):08x}"


def _name_of(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise ConfigError('Each of allowed_tools is {"type": "function", "function": {"name": ...}}.')
