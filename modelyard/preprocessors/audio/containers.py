"""What the two ends of a file say about its length. FFmpeg takes most files that are cut short for shorter ones."""

import re
import struct

HEAD, TAIL = 8192, 65_536  # bytes: where headers state a size, and the most that a page of Ogg holds

_OPEN_ENDED = 0x7FFF_0000  # in 32 bits, a size from here on comes from a writer that could not go back to fill it in
_SLACK = 64  # bytes: writers differ in which headers they count
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_TIMED_BY_SIZE = ("aac", "ac3", "amr", "asf", "caf", "eac3", "mp3", "w64", "wav")


def stated_size(kind: str, head: bytes) -> int | None:
    """In bytes. `kind` is FFmpeg's name for the container."""
    size = 0
    if kind in ("wav", "avi", "aiff"):
        size = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        size *= size < _OPEN_ENDED
    elif kind == "w64":
        size = int.from_bytes(head[16:24], "little", signed=True)
    elif kind == "caf" and (place := head.find(b"data")) > 0:
        size = int.from_bytes(head[place + 4 : place + 12], signed=True)
    elif kind == "asf" and (place := head.find(_ASF_PROPERTIES)) > 0:
        size = int.from_bytes(head[place + 40 : place + 48], "little")
    elif kind == "mp3" and (tag := re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", head, re.DOTALL)):
        size = int.from_bytes(tag[1])
    elif kind == "flv" and (entry := re.search(rb"\x08filesize\0([\x40-\x43].{7})", head, re.DOTALL)):
        size = int(struct.unpack(">d", entry[1])[0])
    elif kind == "matroska" and (number := head.partition(_MATROSKA_SEGMENT)[2]):
        length = 9 - number[0].bit_length()  # its leading zeros say how long it is
        unknown = 2 ** (7 * length) - 1
        size = (int.from_bytes(number[:length]) & unknown) % unknown
    return size if size > 0 else None


def duration_is_guessed(kind: str, head: bytes) -> bool:
    """Where no length is stated, FFmpeg divides the size by the first frames' bit rate, and may be far off."""
    return kind in _TIMED_BY_SIZE and stated_size(kind, head) is None


def is_cut_short(kind: str, head: bytes, tail: bytes, size: int) -> bool:
    if kind == "ogg":
        return not any(_ends_ogg(tail[page.start() :]) for page in re.finditer(rb"OggS\0[\x04-\x07]", tail))
    return size + _SLACK < (stated_size(kind, head) or 0)


def tag_size(head: bytes) -> int:
    """The bytes of an ID3 tag, which may hold a picture, before the container begins."""
    digits = head[6:10] if head.startswith(b"ID3") else b""
    return sum((digit & 0x7F) << 7 * place for place, digit in enumerate(reversed(digits)))


def _ends_ogg(page: bytes) -> bool:
    """Whether a page that is marked as the last is whole. Its header ends with the sizes of its parts."""
    return len(page) > 26 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
