"""Decodes audio and video files with PyAV. FFmpeg is handed an open file, and may open nothing by itself."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from modelyard.errors import InputError, warn
from modelyard.preprocessors.audio_signals import RATES, Recording, converted, mixed
from modelyard.preprocessors.log_mel import Samples

# Containers that hold their own samples. Playlists and the like, which name other files, are left out.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_LOCAL_ONLY = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


def from_file(source: Any) -> Recording:
    """`source` is a path, bytes or a binary file. It is opened here, so that a wrong one fails before any work."""
    import av

    name = _name_of(source)
    with contextlib.ExitStack() as stack:
        try:
            file = _seekable_if_needed(_opened(source, stack), stack)
            container = stack.enter_context(av.open(file, "r", container_options=_LOCAL_ONLY, metadata_errors="ignore"))
        except (av.FFmpegError, OSError, ValueError) as error:
            raise InputError(_reason(name, error, isinstance(error, av.FFmpegError))) from error
        stream: Any = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{name} has no audio track that can be decoded.")

        duration = None
        if stream.duration and stream.time_base:
            duration = float(stream.duration * stream.time_base)
        elif container.duration and len(container.streams) == 1:
            duration = container.duration / av.time_base
        blocks = _blocks(stack.pop_all(), _frames(container, stream, name, duration), name)
    next(blocks)  # now closing or dropping it closes the file
    return Recording(name, blocks, duration)


def _blocks(stack: contextlib.ExitStack, frames: Iterator[Any], name: str) -> Generator[Any, None, None]:
    with stack:
        yield None
        blocks: Iterator[Samples] = mixed(converted(frames), name)
        yield from blocks


def _frames(container: Any, stream: Any, name: str, duration: float | None) -> Iterator[Any]:
    """What can be decoded. A damaged part is passed over, and reported at the end."""
    import av

    seconds, damaged = 0.0, False
    try:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                frames, damaged = [], True
            for frame in frames:
                if frame.rate not in RATES:
                    raise InputError(f"{name} claims a sampling rate of {frame.rate:,} Hz.")
                seconds += frame.samples / frame.rate
                yield frame
            damaged |= packet.is_corrupt and duration is not None  # a stream of unknown length ends on a short read
    except av.FFmpegError:
        damaged = True
    if damaged and not seconds:
        raise InputError(f"{name} is damaged: none of its audio can be decoded.")
    if damaged or (duration and seconds < 0.98 * duration - 0.25):
        stated = f" of the {duration:.1f} s that it states" if duration and duration > seconds + 0.1 else ""
        warn(f"{name} seems to be damaged or cut short. {seconds:.1f} s{stated} could be decoded.")


def _name_of(source: Any) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fsdecode(name)[:300] if isinstance(name, str | os.PathLike) else "The audio"


def _opened(source: Any, stack: contextlib.ExitStack) -> Any:
    if isinstance(source, str | os.PathLike):
        return stack.enter_context(Path(source).expanduser().open("rb"))
    if isinstance(source, io.TextIOBase):
        raise ValueError("it is open as text, and needs the mode 'rb'")
    return source if hasattr(source, "read") else io.BytesIO(source)


def _seekable_if_needed(file: Any, stack: contextlib.ExitStack) -> Any:
    """A pipe is read as it comes, unless it brings MP4 or CAF, whose index may be at the end."""
    if hasattr(file, "seekable") and file.seekable():
        return _Rest(file)
    head = b""
    while len(head) < 8 and (more := file.read(8 - len(head))):
        head += more
    if head[4:] != b"ftyp" and head[:4] != b"caff":
        return _Pipe(head, file)
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(head)
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return _Rest(copy)


def _reason(name: str, error: Exception, undecodable: bool) -> str:
    if undecodable:
        return f"{name} is not audio or video in a format that modelyard reads, or it is empty or cut short."
    if "://" in name:
        return f"{name} is a URL, and only local audio is read. Download it first."
    return f"{name} cannot be read: {getattr(error, 'strerror', None) or error}."


class _Pipe:
    def __init__(self, head: bytes, file: Any) -> None:
        self._head = io.BytesIO(head)
        self._read = getattr(file, "read1", file.read)

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._read(size)


class _Rest:
    """A file from where it stands, and without its name: the content alone decides the format."""

    def __init__(self, file: Any) -> None:
        self._file, self._start = file, file.tell()
        self.read = file.read

    def tell(self) -> int:
        position: int = self._file.tell() - self._start
        return position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            self._file.seek(offset + self._start * (whence == os.SEEK_SET), whence)
        except (OSError, ValueError, OverflowError):  # a damaged file may point anywhere
            return -1
        return self.tell()
