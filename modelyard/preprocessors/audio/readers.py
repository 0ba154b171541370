"""Paths, bytes, files and pipes, as the nameless file that FFmpeg reads."""

import contextlib
import io
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

_INDEX_MAY_BE_LAST = re.compile(rb"caff|....(ftyp|moov|mdat|wide|free|skip)", re.DOTALL)  # CAF, MP4 and QuickTime
_HEAD, _TAIL = 2**24, 2**16  # bytes: room for a picture before the header, and for a page of Ogg


def open_reader(source: Any, stack: contextlib.ExitStack) -> "Reader":
    """What is opened here closes with `stack`."""
    if isinstance(source, io.TextIOBase):
        raise ValueError("it is open as text, and needs the mode 'rb'")
    if isinstance(source, str | os.PathLike):  # Path.expanduser fails on a file that is called ~draft.wav
        source = stack.enter_context(Path(os.path.expanduser(source)).open("rb"))  # noqa: SIM115
    file: Any = source if hasattr(source, "read") else io.BytesIO(source)
    if hasattr(file, "seekable") and file.seekable():
        return Reader(file, start=file.tell())
    taken = b"".join(file.read(1) for _ in range(8))  # a pipe may give fewer bytes than it is asked for
    if not _INDEX_MAY_BE_LAST.match(taken):
        if isinstance(file, io.BufferedReader):  # a thread that waits for it holds its lock, and Python aborts at exit
            file, taken = file.raw, taken + file.read1()
        return Reader(file, taken=taken)
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(taken)
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return Reader(copy, start=0)


class Reader:
    """A file from `start` on, or a pipe from which `taken` has been read. It keeps the first and last bytes read."""

    def __init__(self, file: Any, *, start: int | None = None, taken: bytes = b"") -> None:
        self._file, self._start, self._taken = file, start, io.BytesIO(taken)
        self._read = getattr(file, "read1", file.read)
        self._position = 0
        self.opening = taken[:8]  # of a pipe
        self.head: bytearray | None = bytearray()
        self.tail = b""

    def read(self, size: int) -> bytes:
        data: bytes = self._taken.read(size) or self._read(size)
        if self.head is not None and len(self.head) < _HEAD:
            self.head += data
        self.tail, self._position = (self.tail + data)[-_TAIL:], self._position + len(data)
        return data

    def seekable(self) -> bool:
        return self._start is not None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            self._file.seek(offset + (self._start or 0) * (whence == os.SEEK_SET), whence)
        except (OSError, ValueError, OverflowError):  # a damaged file may point anywhere
            return -1
        self._position = int(self._file.tell() - self._start)
        return self._position

    def size(self) -> int:
        while not self.seekable() and self.read(_TAIL):
            pass
        return self.seek(0, os.SEEK_END) if self.seekable() else self._position
