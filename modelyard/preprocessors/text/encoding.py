"""Tokens with their types and their places in the text, and how one or two texts fit into a model's input."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from modelyard.errors import InputError

Cut = Literal["longest", "first", "second"]


@dataclass(frozen=True)
class Encoding:
    """Each list has an entry for each token."""

    ids: list[int]
    type_ids: list[int]
    offsets: list[tuple[int, int]]
    """The token's characters in its own text. A special token has (0, 0)."""
    word_ids: list[int | None]
    sequence_ids: list[int | None]
    """0 in the first text, 1 in the second, and None for the special tokens around them."""
    truncated: bool = False

    @classmethod
    def of(cls, encoded: Any) -> Self:
        return cls(encoded.ids, encoded.type_ids, encoded.offsets, encoded.word_ids, encoded.sequence_ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Encoding":
        return Encoding(
            self.ids[part], self.type_ids[part], self.offsets[part], self.word_ids[part], self.sequence_ids[part]
        )

    @property
    def row(self) -> dict[str, list[int]]:
        """What `Encoder.run_batch` takes."""
        return {"input_ids": self.ids, "token_type_ids": self.type_ids}

    @property
    def _columns(self) -> tuple[list[Any], ...]:
        return self.ids, self.type_ids, self.offsets, self.word_ids, self.sequence_ids


class Template:
    """Where a tokenizer puts its special tokens and each text, as an example of its own shows."""

    def __init__(self, example: Encoding) -> None:
        runs = [list(run) for _, run in itertools.groupby(range(len(example)), example.sequence_ids.__getitem__)]
        self._parts = [example[run[0] : run[-1] + 1] for run in runs]
        self.added = example.sequence_ids.count(None)

    def fill(self, texts: Sequence[Encoding]) -> Encoding:
        whole = Encoding([], [], [], [], [])
        for part in self._parts:
            if (number := part.sequence_ids[0]) is not None:
                text = texts[number]
                part = replace(text, type_ids=part.type_ids[:1] * len(text), sequence_ids=[number] * len(text))
            for column, values in zip(whole._columns, part._columns, strict=True):
                column += values
        return whole

    def cut(self, texts: Sequence[Encoding], max_tokens: int, which: Cut, *, keep_end: bool) -> Encoding:
        lengths, room = [len(text) for text in texts], max_tokens - self.added
        if sum(lengths) <= room:
            return self.fill(texts)
        if len(texts) == 1:
            lengths = [room]
        elif which == "longest":  # the shorter keeps up to half
            shorter = min(*lengths, room // 2)
            lengths = [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
        else:
            lengths = [room - lengths[1], lengths[1]] if which == "first" else [lengths[0], room - lengths[0]]
        if any(length < min(1, len(text)) for length, text in zip(lengths, texts, strict=True)):
            raise InputError(f"The limit of {max_tokens:,} tokens leaves no room for the text that is to be cut.")
        kept = [text[len(text) - n :] if keep_end else text[:n] for text, n in zip(texts, lengths, strict=True)]
        return replace(self.fill(kept), truncated=True)

    def windows(self, texts: Sequence[Encoding], max_tokens: int, overlap: int) -> list[Encoding]:
        *fixed, long = texts
        room = max_tokens - self.added - sum(map(len, fixed))
        if len(long) <= room:
            return [self.fill(texts)]
        if not 0 <= overlap < room - room // 8:  # the work would grow many times faster than the text
            raise InputError(
                f"Each window of {max_tokens:,} tokens has room for {max(room, 0):,} of the long text, which is too "
                f"few for an overlap of {overlap:,}. Lower the stride{', or shorten the question' * bool(fixed)}."
            )
        starts = range(0, len(long) - overlap, room - overlap)
        return [self.fill([*fixed, long[start : start + room]]) for start in starts]
