"""A pipeline's log-probabilities, in the two shapes that OpenAI gives them."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pydantic import BaseModel

from modelyard.preprocessors import Tokenizer
from modelyard.preprocessors.text.detokenizer import Detokenizer
from modelyard.server.choices import Result
from modelyard.server.growth import Growth

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int] | None


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None = None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


def for_chat(entries: Sequence[Result]) -> ChatLogprobs:
    def fields(entry: Result) -> dict[str, Any]:
        token = entry["token"]
        return {"token": token, "logprob": _finite(entry), "bytes": None if _BROKEN in token else list(token.encode())}

    content = [
        TokenLogprob(**fields(entry), top_logprobs=[Alternative(**fields(each)) for each in entry["top"]])
        for entry in entries
    ]
    return ChatLogprobs(content=content)


class CompletionScores:
    """Follows one choice of a completion. Offsets count characters from the start of the text that it `continues`."""

    def __init__(self, tokenizer: Tokenizer, continues: str) -> None:
        self._tokenizer = tokenizer
        self._growth = Growth()
        self._detokenizer = Detokenizer(tokenizer.decode, tokenizer.encode_literally(continues[-1:]))
        self._offset = len(continues)
        self._started = False

    def __call__(self, chunk: Result) -> CompletionLogprobs:
        entries = [] if self._started else list(chunk.get("prompt_logprobs", ()))
        offsets, self._started = self._prompt_offsets(entries), True
        for entry in self._growth.logprobs(chunk):
            entries.append(entry)
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.push([entry["token_id"]]))
        return CompletionLogprobs(
            tokens=[entry["token"] for entry in entries],
            token_logprobs=[None if entry["logprob"] is None else _finite(entry) for entry in entries],
            top_logprobs=[None if entry["logprob"] is None else _by_text(entry) for entry in entries],
            text_offset=offsets,
        )

    def _prompt_offsets(self, entries: Sequence[Result]) -> list[int]:
        """They are counted back from the prompt's end, since its start may have been cut, or given a token."""
        decode = functools.partial(self._tokenizer.decode, keep=set(self._tokenizer.special_ids.values()))
        detokenizer = Detokenizer(decode, [])
        lengths = [len(detokenizer.push([entry["token_id"]])) for entry in entries]
        return [max(offset, 0) for offset in accumulate(lengths, initial=self._offset - sum(lengths))][:-1]


def _by_text(entry: Result) -> dict[str, float]:
    """The alternatives, and the token itself. Of several with one spelling, the likeliest stays."""
    found: dict[str, float] = {}
    for each in (*entry["top"], entry):
        found.setdefault(each["token"], _finite(each))
    return found


def _finite(entry: Result) -> float:
    return max(float(entry["logprob"]), _IMPOSSIBLE)
