"""How each family of models writes a call to a tool. A plugin registers another in `TOOL_FORMATS`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from modelyard.errors import ConfigError
from modelyard.preprocessors.text.grammars import Lark
from modelyard.registry import TOOL_FORMATS


class ToolFormat:
    """Calls are written as: `opening` `first` name `middle` arguments `last`, more of them after `again`, `closing`."""

    sign = ""
    """Text in a chat template that shows this format. The format that was registered last is tried first."""

    opening = ""
    first = ""
    middle = ""
    last = ""
    again: str | None = None  # from one call's `last` to the next one's name. With None, a turn has one call
    closing = ""
    follows_text = True  # if not, the calls are the whole answer

    def arguments(self, lark: Lark, schema: Mapping[str, Any], name: str) -> str:
        """The grammar of one tool's arguments."""
        return lark.schema(schema, name)

    def read(self, text: str, schema: Mapping[str, Any]) -> tuple[str, int | None]:
        """From a text that starts with arguments: those so far as JSON, and where they end, if they do."""
        try:
            end = json.JSONDecoder().raw_decode(text)[1]
        except ValueError:
            return text, None
        return text[:end], end


@TOOL_FORMATS.register_module(module_name="llama3")
class Llama3(ToolFormat):
    sign = '"parameters": '
    opening, middle, last = '{"name": "', '", "parameters": ', "}"
    follows_text = False


@TOOL_FORMATS.register_module(module_name="hermes")
class Hermes(ToolFormat):
    """Also Qwen2.5's and Qwen3's, and the form for a template that knows no tools."""

    sign = opening = "<tool_call>"
    first, middle, last = '\n{"name": "', '", "arguments": ', "}\n</tool_call>"
    again = '\n<tool_call>\n{"name": "'


@TOOL_FORMATS.register_module(module_name="mistral")
class Mistral(ToolFormat):
    sign = opening = "[TOOL_CALLS]"
    first, middle, last, again, closing = '[{"name": "', '", "arguments": ', "}", ', {"name": "', "]"


@TOOL_FORMATS.register_module(module_name="mistral-args")
class LaterMistral(ToolFormat):
    sign = middle = "[ARGS]"
    opening = again = "[TOOL_CALLS]"


@TOOL_FORMATS.register_module(module_name="qwen-xml")
class QwenXml(ToolFormat):
    """Each parameter is between tags. A string stands there bare, and any other value as JSON."""

    sign, opening = "<function=", "<tool_call>"
    first, middle, last = "\n<function=", ">\n", "</function>\n</tool_call>"
    again = "\n<tool_call>\n<function="
    _END = "\n</parameter>\n"

    def arguments(self, lark: Lark, schema: Mapping[str, Any], name: str) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", ())
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        lark.check(schema, name)
        other = schema.keys() - {"type", "properties", "required", "additionalProperties", *shared, *_NOTES}
        if unenforced := sorted(other) or ["required"] * bool(set(required) - set(properties)):
            raise ConfigError(f"{name} cannot be enforced in this model's format: it has {unenforced[0]!r}.")
        if _ROOT_REFERENCE.search(json.dumps(schema)):  # each value is compiled alone, with only the definitions
            raise ConfigError(f"{name} cannot be enforced in this model's format: a '$ref' points outside '$defs'.")
        parts = []
        for key, value in properties.items():
            if flaw := self._flaw(key, value):
                raise ConfigError(f"{name} cannot be enforced in this model's format: {key!r} has {flaw}.")
            tag = lark.choices([f"<parameter={key}>\n"])
            parts.append(f"({tag} {self._value(lark, value, shared, name)}){'' if key in required else '?'}")
        return " ".join(parts)

    def _flaw(self, key: str, schema: Any) -> str | None:
        """What keeps a parameter from being written between tags, and from being read back."""
        if "\n" in key:
            return "a line break"
        if schema is False:
            return "no possible value"
        if not _is_text(schema):
            return None
        if rules := sorted(schema.keys() - {"type", "enum", *_NOTES}):
            return repr(rules[0])
        return "a closing tag in its enum" if any(self._END in f"{each}\n" for each in schema.get("enum", ())) else None

    def _value(self, lark: Lark, schema: Any, shared: Mapping[str, Any], name: str) -> str:
        """The grammar of a parameter's value, with its closing tag."""
        end = lark.literal(self._END)
        if not _is_text(schema):
            return f"{lark.schema({**shared, **(schema if isinstance(schema, dict) else {})}, name)} {end}"
        if "enum" in schema:
            return f"{lark.choices([each for each in schema['enum'] if isinstance(each, str)])} {end}"
        return lark.until(self._END)

    def read(self, text: str, schema: Mapping[str, Any]) -> tuple[str, int | None]:
        values, end = {}, 0
        while found := _PARAMETER.match(text, end):
            bare = _is_text(schema["properties"][found[1]])
            values[found[1]], end = found[2] if bare else json.loads(found[2]), found.end()
        return (json.dumps(values, ensure_ascii=False), end) if text.startswith("</", end) else ("", None)


_NOTES = ("title", "description", "default", "examples", "$schema")
_ROOT_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')
_PARAMETER = re.compile(r"<parameter=([^\n]*)>\n(.*?)\n</parameter>\n", re.DOTALL)


def _is_text(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string"


def from_response_template(calls: Mapping[str, Any]) -> ToolFormat:
    """The format that the `tool_calls` field of a tokenizer's `response_template` describes."""
    if calls.get("content") == "xml-inline" and QwenXml.sign in str(calls.get("open_pattern")):
        return QwenXml()
    opening, closing = _marker(calls, "open"), _marker(calls, "close")
    if calls.get("content") != "json" or calls.get("content_args") or not opening or closing is None:
        raise ConfigError(
            "The tokenizer's response_template writes calls in a way that cannot be enforced. Pass tool_format."
        )
    if (opening, closing) == (Hermes.opening, "</tool_call>"):
        return Hermes()
    made = ToolFormat()
    made.opening, named, made.middle = opening.partition(_NAME)
    made.last = closing
    if not named:  # the name is within the JSON
        made.first, made.middle, made.last = '{"name": "', '", "arguments": ', "}" + closing
    made.again = made.opening + made.first if calls.get("repeats") else None
    return made


_NAME = "\0"


def _marker(field: Mapping[str, Any], key: str) -> str | None:
    """A marker's text. Of a pattern, only optional whitespace and a group for the name may be left over."""
    if isinstance(text := field.get(key), str | list):
        return text if isinstance(text, str) else next(iter(text), None)
    pattern = re.sub(r"\(\?P<name>[^()]*\)", _NAME, str(field.get(f"{key}_pattern", "."))).replace(r"\s*", "")
    if re.search(r"[.*+?()\[\]{}|^$]|\\[A-Za-mo-z0-9]", re.sub(r"\\\W", "", pattern)):
        return None
    return re.sub(r"\\(\W)", r"\1", pattern).replace(r"\n", "\n")
