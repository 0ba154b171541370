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
        return any("tools" in source for source in self._text.chat_templates.values())

    def tool_format(self, name: str | None) -> ToolFormat:
        if name is not None:
            made: ToolFormat = TOOL_FORMATS.require(name)()
            return made
        if calls := self._described.get("tool_calls"):
            return from_response_template(calls)
        source = " ".join(self._text.chat_templates.values()) * self.knows_tools
        formats = reversed(TOOL_FORMATS.modules["default"].values())
        made = next((cls for cls in formats if cls.sign and cls.sign in source), Hermes)()
        return made

    def thinking(self, prompt: str) -> Thinking | None:
        """For a reasoning model. Its template may have opened the thoughts, or have closed them to turn them off."""
        field = self._described.get("reasoning_content") or self._described.get("thinking") or {}
        source, stated = " ".join(self._text.chat_templates.values()), (field.get("open"), field.get("close"))
        marks = (
            stated
            if all(isinstance(mark, str) for mark in stated)
            else next((m for m in _MARKS if m[1] in source or m[0] in source), None)
        )
        if marks is None or prompt.rstrip().endswith(marks[1]):
            return None
        return Thinking(marks[0], marks[1], opened=prompt.rstrip().endswith(marks[0].rstrip()))

    @property
    def _described(self) -> Mapping[str, Any]:
        fields: Mapping[str, Any] = (self._text.tokenizer.config.get("response_template") or {}).get("fields") or {}
        return fields
