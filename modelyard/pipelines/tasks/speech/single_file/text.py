"""The graph's last part: from tokens to strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelyard.pipelines.tasks.speech.single_file.script import Term

_NOTHING = 256  # an id that `BpeDecoder` passes over. It cannot take an empty row
_SPACES = b" \t\n\r\v\f"


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    stand_ins = map(chr, range(256, 512))
    return [chr(byte) if chr(byte).isprintable() and byte != ord(" ") else next(stand_ins) for byte in range(256)]


def texts_of(rows: Term, spellings: Sequence[bytes]) -> Term:
    """A string for each row of tokens, without the spaces at its ends.

    `BpeDecoder` is given single bytes, since a token may hold a part of a character, and ONNX Runtime fails on a string
    that is not valid UTF-8.
    """
    s, alphabet = rows.script, byte_alphabet()
    vocabulary: dict[str, Any] = {
        "id_vocab": "\n".join(alphabet),
        "byte_decoder": "\n".join(f"{ord(character)}\t{byte}" for byte, character in enumerate(alphabet)),
        "added_tokens": f"{_NOTHING}\t_",
        "all_special_ids": str(_NOTHING),
        "skip_special_tokens": 1,
    }

    def add_row(row: Term, texts: Term) -> list[Any]:
        data = _stripped(_whole_characters(_bytes_of(rows.take(row), spellings)))
        return [True, s.join(texts, s.op("ai.onnx.contrib:BpeDecoder", s.join(data, [_NOTHING]), **vocabulary))]

    return s.loop(rows.size(0), add_row, np.array([], object))[0]


def _bytes_of(tokens: Term, spellings: Sequence[bytes]) -> Term:
    s, lengths = tokens.script, np.array([len(spelling) for spelling in spellings], np.int32)
    starts, places = s.constant(np.cumsum(lengths, dtype=np.int32) - lengths), s.constant(np.arange(lengths.max()))
    column = tokens.reshape(-1, 1)
    used = places < s.constant(lengths).take(column).cast(np.int64)
    indices = (starts.take(column).cast(np.int64) + places).keep(used.reshape(-1), axis=None)
    return s.constant(np.frombuffer(b"".join(spellings), np.uint8)).take(indices).cast(np.int64)


def _whole_characters(data: Term) -> Term:
    """Drop what is not valid UTF-8, and NUL, which would end the string."""
    s = data.script
    # By a character's first byte: its length, and the range of its second byte.
    lengths, least, most = np.zeros(256, np.int64), np.full(256, 0x80), np.full(256, 0xBF)
    lengths[0x01:0x80], lengths[0xC2:0xE0], lengths[0xE0:0xF0], lengths[0xF0:0xF5] = 1, 2, 3, 4
    least[0xE0], least[0xF0], most[0xED], most[0xF4] = 0xA0, 0x90, 0x9F, 0x8F

    data = s.join(data, [0])  # never empty
    length = s.constant(lengths).take(data)
    second, third, fourth = (data.pad(0, distance).cut(distance) for distance in (1, 2, 3))
    whole = (
        ((length < 2) | second.within(s.constant(least).take(data), s.constant(most).take(data)))
        & ((length < 3) | third.within(0x80, 0xBF))
        & ((length < 4) | fourth.within(0x80, 0xBF))
    )
    spans = length * whole.cast(np.int64)
    inside = spans > 0
    for distance in (1, 2, 3):
        inside |= spans.pad(distance, 0).cut(0, -distance) > distance
    return data.keep(inside)


def _stripped(data: Term) -> Term:
    s = data.script
    visible = s.constant(np.isin(np.arange(256), list(_SPACES), invert=True).astype(np.int64)).take(data)
    return data.keep((s.op("CumSum", visible, 0) > 0) & (s.op("CumSum", visible, 0, reverse=1) > 0))
