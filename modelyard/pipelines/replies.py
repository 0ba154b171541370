"""A chat model's text, taken apart into its thoughts, its answer and its calls to tools."""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from modelyard.pipelines.tools import Offer
from modelyard.preprocessors.text.grammars import Lark


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: dict[str, Any] | None  # None until the call is whole
    arguments_text: str  # as JSON, as far as it is written


class Thinking(NamedTuple):
    """The marks around a reasoning model's thoughts."""

    opening: str
    closing: str
    opened: bool  # by the prompt

    def grammar(self, lark: Lark) -> str:
        thoughts = f"{lark.until(self.closing)} /\\n{{1,2}}/?"
        return thoughts if self.opened else f"({lark.literal(self.opening)} {thoughts})?"


@dataclass(frozen=True)
class Reply:
    """What may be in the text of one turn. Each part of it only ever grows as the text does."""

    thinking: Thinking | None
    offer: Offer | None
    prompt: Sequence[int]

    @property
    def markers(self) -> str:
        """All the fixed text that it looks for. Special tokens that are spelled there must be decoded."""
        form = self.offer.format if self.offer else None
        calls = (form.opening, form.first, form.middle, form.last, form.again or "", form.closing) if form else ()
        return " ".join([*(self.thinking[:2] if self.thinking else ()), *calls])

    def grammar(self, lark: Lark, answer: str | None) -> str | None:
        body = self.offer.grammar(lark, answer) if self.offer else answer
        return f"{self.thinking.grammar(lark)} {body}" if body and self.thinking else body

    def parts(self, text: str, *, whole: bool) -> dict[str, Any]:
        """Until the text is `whole`, an end that may become a marker is held back."""
        found: dict[str, Any] = {}
        if self.thinking:
            found["reasoning"], text = _thoughts(text, self.thinking, whole)
        if self.offer:
            text, found["tool_calls"] = self._calls(text, self.offer, whole)
        return {**found, "answer": text}

    def _calls(self, text: str, offer: Offer, whole: bool) -> tuple[str, list[ToolCall]]:
        form, calls = offer.format, list[ToolCall]()
        answer, opened, rest = text.partition(form.opening)
        if not (form.follows_text and offer.amid_text):  # an answer may start as a call does
            starts = [form.opening + form.first + name + form.middle for name in offer.schemas]
            if not text.startswith(tuple(starts)):
                return "" if not whole and any(start.startswith(text) for start in starts) else text, calls
        elif not opened:
            return text if whole else _certain(text, form.opening).rstrip(), calls
        lead: str | None = form.first
        while lead is not None and rest.startswith(lead):
            name, middle, rest = rest.removeprefix(lead).partition(form.middle)
            if not middle or name not in offer.schemas:
                break
            written, end = form.read(rest, offer.schemas[name])
            arguments = None if end is None else json.loads(written)
            calls.append(ToolCall(id=self._id(len(calls)), name=name, arguments=arguments, arguments_text=written))
            if end is None:
                break
            lead, rest = form.again, rest[end:].removeprefix(form.last)
        return answer.rstrip(), calls

    def _id(self, number: int) -> str:
        """It is the same in every chunk of a stream, and differs between the turns of a conversation."""
        return hashlib.sha256(f"{number} {self._turn}".encode()).hexdigest()[:9]

    @functools.cached_property
    def _turn(self) -> str:
        return f"{len(self.prompt)} {hash(tuple(self.prompt))}"


def _thoughts(text: str, marks: Thinking, whole: bool) -> tuple[str, str]:
    """The thoughts, and the text after them."""
    if not marks.opened:
        start = text.lstrip()
        if not start.startswith(marks.opening):
            return "", "" if not whole and marks.opening.startswith(start) else text
        text = start.removeprefix(marks.opening)
    thoughts, closed, rest = text.partition(marks.closing)
    return (thoughts if closed or whole else _certain(thoughts, marks.closing)).strip(), rest.lstrip("\n")


def _certain(text: str, marker: str) -> str:
    held = next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)
    return text[: len(text) - held]
