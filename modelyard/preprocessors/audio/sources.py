"""Paths, bytes, files and pipes, as the nameless files that FFmpeg reads: the content alone decides the format."""

import contextlib
import io
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from modelyard.preprocessors.audio.containers import HEAD, TAIL, tag_size

_FIRST_ATOMS = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")  # of MP4 and QuickTime


class Seekable:
    """A file from where it stands."""

    def __init__(self, file: Any) -> None:
        self._file, self._start = file, file.tell()
        self.read = file.read
        self.head = _head_of(file)[-HEAD:]
        file.seek(self._start)

    def tell(self) -> int:
        position: int = self._file.tell() - self._start
        return position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            self._file.seek(offset + self._start * (whence == os.SEEK_SET), whence)
        except (OSError, ValueError, OverflowError):  # a damaged file may point anywhere
            return -1
        return self.tell()

    def end(self) -> tuple[bytes, int]:
        """Its last bytes, and its size."""
        size = self.seek(0, os.SEEK_END)
        self.seek(max(0, size - TAIL))
        return _exactly(self, TAIL), size


class Pipe:
    """A file that is read once, as it comes. `taken` is what has been read from it already."""

    def __init__(self, taken: bytes, file: Any) -> None:
        self._taken, self._read = io.BytesIO(taken), getattr(file, "read1", file.read)
        self._tail, self._size = b"", 0
        self.head = taken[-HEAD:]

    def read(self, size: int) -> bytes:
        data: bytes = self._taken.read(size) or self._read(size)
        self._tail, self._size = (self._tail + data)[-TAIL:], self._size + len(data)
        return data

    def end(self) -> tuple[bytes, int]:
        while self.read(TAIL):
            pass
        return self._tail, self._size


def name_of(source: Any) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fsdecode(name)[:300] if isinstance(name, str | os.PathLike) else "The audio"


def opened(source: Any, stack: contextlib.ExitStack) -> Seekable | Pipe:
    """What is opened here closes with `stack`. A pipe of MP4 or CAF is copied, since its index may be at the end."""
    if isinstance(source, io.TextIOBase):
        raise ValueError("it is open as text, and needs the mode 'rb'")
    if isinstance(source, str | os.PathLike):  # Path.expanduser fails on a file that is called ~draft.wav
        source = stack.enter_context(Path(os.path.expanduser(source)).open("rb"))  # noqa: PTH111, SIM115
    file = source if hasattr(source, "read") else io.BytesIO(source)
    if hasattr(file, "seekable") and file.seekable():
        return Seekable(file)
    taken = _head_of(file)
    if taken[4:8] not in _FIRST_ATOMS and not taken.startswith(b"caff"):
        return Pipe(taken, file)
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(taken)
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return Seekable(copy)


def _head_of(file: Any) -> bytes:
    head = _exactly(file, HEAD)
    return head + _exactly(file, tag_size(head))


def _exactly(file: Any, size: int) -> bytes:
    """Fewer bytes only at the end."""
    data = bytearray()
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return bytes(data)
