"""What each chunk of a stream adds to the chunks before it. A whole result counts as a stream of one chunk."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from modelyard.pipelines.replies import ToolCall
from modelyard.server.choices import Result


class Piece(NamedTuple):
    """More text of the thoughts, of the answer, or of a call's arguments."""

    part: Literal["reasoning", "answer"] | int  # a number is a call's
    text: str
    opens: ToolCall | None = None  # the call that it is the first piece of


def new_text(chunk: Result) -> str:
    """A plugin with no stream of its own gives its whole result at once."""
    text: str = chunk.get("delta", chunk["text"])
    return text


class Growth:
    """Follows one choice."""

    def __init__(self) -> None:
        self._sent: dict[str | int, int] = {}

    def pieces(self, chunk: Result) -> Iterator[Piece]:
        if thoughts := self._unsent("reasoning", chunk.get("reasoning", "")):
            yield Piece("reasoning", thoughts)
        if answer := self._unsent("answer", chunk["answer"]) if "answer" in chunk else new_text(chunk):
            yield Piece("answer", answer)
        for number, call in enumerate(chunk.get("tool_calls", ())):
            if number not in self._sent:
                yield Piece(number, "", call)
            if arguments := self._unsent(number, call["arguments_text"]):
                yield Piece(number, arguments)

    def logprobs(self, chunk: Result) -> list[Any]:
        """Those of the new tokens. The last chunk repeats the earlier ones."""
        told, entries = self._sent.get("logprobs", 0), list(chunk.get("logprobs", ()))
        entries = entries[told:] if chunk.get("finish_reason") else entries
        self._sent["logprobs"] = told + len(entries)
        return entries

    def _unsent(self, part: str | int, text: str) -> str:
        sent, self._sent[part] = self._sent.get(part, 0), len(text)
        return text[sent:]
