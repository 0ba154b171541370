"""What a chat model's template and tokenizer tell of how it thinks, and of how it calls tools."""

import functools
from collections.abc import Mapping
from typing import Any

from modelyard.pipelines.replies import Thinking
from modelyard.preprocessors import TextPreprocessor
from modelyard.preprocessors.text.tool_formats import Hermes, ToolFormat, from_response_template
from modelyard.registry import TOOL_FORMATS

_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class Dialect:
    def __init__(self, text: TextPreprocessor) -> None:
        self._text = text

    @functools.cached_property
    def knows_tools(self) -> bool:
        """Whether its template writes tools and calls by itself."""
        return "tools" in self._source

    def tool_format(self, name: str | None) -> ToolFormat:
        if name is None and (calls := self._described.get("tool_calls")):
            return from_response_template(calls)
        source = self._source * self.knows_tools
        shown = [cls for cls in TOOL_FORMATS.modules["default"].values() if cls.sign and cls.sign in source]
        chosen: type[ToolFormat] = [Hermes, *shown][-1] if name is None else TOOL_FORMATS.require(name)
        return chosen()

    def thinking(self, prompt: str) -> Thinking | None:
        """For a reasoning model. Its template may have opened the thoughts, or have closed them to turn them off."""
        match self._described.get("reasoning_content") or self._described.get("thinking"):
            case {"open": str(opening), "close": str(closing)}:
                pass
            case _:
                opening, closing = next((pair for pair in _MARKS if any(m in self._source for m in pair)), ("", ""))
        if not closing or prompt.rstrip().endswith(closing):
            return None
        return Thinking(opening, closing, opened=prompt.rstrip().endswith(opening.rstrip()))

    @functools.cached_property
    def _source(self) -> str:
        return " ".join(self._text.chat_templates.values())

    @property
    def _described(self) -> Mapping[str, Any]:
        fields: Mapping[str, Any] = (self._text.tokenizer.config.get("response_template") or {}).get("fields") or {}
        return fields
