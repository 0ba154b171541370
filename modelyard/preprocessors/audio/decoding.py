"""Decodes paths, bytes, files and pipes with PyAV. FFmpeg gets a nameless open file, and may open nothing by itself."""

import contextlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import av

from modelyard.errors import InputError, warn
from modelyard.preprocessors.audio.signals import RATES, Recording, converted, mixed

# Containers that hold their own samples. Playlists and the like, which name other files, are left out.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_LOCAL_ONLY = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_INDEX_MAY_BE_LAST = re.compile(rb"caff|....(ftyp|moov|mdat|wide|free|skip)", re.DOTALL)  # CAF, MP4 and QuickTime

# FFmpeg works out the duration of these from the file's size, so one that is cut short passes for a shorter one.
_TIMED_BY_SIZE = ("aac", "ac3", "amr", "asf", "caf", "eac3", "mp3", "w64", "wav")
# The size that a header states tells the two apart, and PyAV does not give it.
_SIZE_FIELDS = {
    "wav": rb"^RIFF(....)",
    "avi": rb"^RIFF(....)",
    "aiff": rb"^FORM(....)",
    "w64": rb"^riff.{12}(....)",
    "asf": rb"\xa1\xdc\xab\x8c\x47\xa9.{34}(....)",
    "caf": rb"data\0\0\0\0(....)",
    "mp3": rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)",
}
_OPEN_ENDED = 0x7FFF_0000  # a size from here on comes from a writer that could not go back to fill it in
_SLACK = 64  # bytes: writers differ in which headers they count
_HEAD, _TAIL = 2**24, 2**16  # bytes: room for a picture before the header, and for a page of Ogg


def from_file(source: Any) -> Recording:
    """`source` is a path, bytes or a binary file. It is opened here, so that a wrong one fails before any work."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    name = os.fsdecode(name)[:300] if isinstance(name, str | os.PathLike) else "The audio"
    with contextlib.ExitStack() as stack:
        with _reading(name):
            file: Any = _opened(source, stack)
            container = stack.enter_context(av.open(file, "r", container_options=_LOCAL_ONLY, metadata_errors="ignore"))
        track = _Track(name, file, container)
        blocks = _blocks(stack.pop_all(), track)
    next(blocks)  # now closing or dropping it closes the file
    duration = track.duration if file.seekable() else None  # a pipe may be live, and then its header is no promise
    return Recording(name, blocks, duration, track.guessed)


def _opened(source: Any, stack: contextlib.ExitStack) -> "_File":
    """What is opened here closes with `stack`."""
    if isinstance(source, io.TextIOBase):
        raise ValueError("it is open as text, and needs the mode 'rb'")
    if isinstance(source, str | os.PathLike):  # Path.expanduser fails on a file that is called ~draft.wav
        source = stack.enter_context(Path(os.path.expanduser(source)).open("rb"))  # noqa: SIM115
    file = source if hasattr(source, "read") else io.BytesIO(source)
    if hasattr(file, "seekable") and file.seekable():
        return _File(file, start=file.tell())
    taken = b"".join(file.read(1) for _ in range(8))  # a pipe may give fewer bytes than it is asked for
    if not _INDEX_MAY_BE_LAST.match(taken):
        return _File(file, taken=taken)
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(taken)
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return _File(copy, start=0)


class _File:
    """A file from `start` on, or a pipe from which `taken` has been read. It keeps the first and last bytes read."""

    def __init__(self, file: Any, *, start: int | None = None, taken: bytes = b"") -> None:
        self._file, self._start, self._taken = file, start, io.BytesIO(taken)
        self._read = getattr(file, "read1", file.read)
        self._position = 0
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


class _Track:
    def __init__(self, name: str, file: _File, container: Any) -> None:
        self.name, self._file, self._container = name, file, container
        self._stream = stream = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{name} has no audio track that can be decoded.")
        self._kind = container.format.name.partition(",")[0]
        self._stated_size, file.head = _stated_size(self._kind, bytes(file.head or b"")), None
        self.guessed = self._kind in _TIMED_BY_SIZE and not self._stated_size
        self.duration: float | None = None
        if stream.duration and stream.time_base:
            self.duration = float(stream.duration * stream.time_base)
        elif container.duration and len(container.streams) == 1:
            self.duration = container.duration / av.time_base

    def frames(self) -> Iterator[Any]:
        """What can be decoded. A damaged part is passed over, and reported at the end."""
        stated = None if self.guessed else self.duration
        seconds, clock, damaged, corrupt = 0.0, 0.0, False, False
        try:
            for packet in self._container.demux():
                if packet.pts is not None:
                    clock = max(clock, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index != self._stream.index:
                    continue
                if packet.size:  # the last one is often short, and so is marked as corrupt in a sound file too
                    damaged, corrupt = damaged or corrupt, packet.is_corrupt
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    frames, damaged = [], True
                for frame in frames:
                    if frame.rate not in RATES:
                        raise InputError(f"{self.name} claims a sampling rate of {frame.rate:,} Hz.")
                    seconds += frame.samples / frame.rate
                    yield frame
        except av.FFmpegError:
            damaged |= stated is None  # or else it may be a tag after the audio, and the length decides
        except IndexError:  # PyAV's, once it has flushed this track, for a track that was not in the header
            pass
        short = stated is not None and seconds < 0.998 * stated - 0.25
        if damaged or short or self._ends_early(clock):
            if not seconds:
                raise InputError(f"{self.name} is damaged or cut short: none of its audio can be decoded.")
            whole = f" of the {stated:.1f} s that it states" if short else ""
            warn(f"{self.name} seems to be damaged or cut short. {seconds:.1f} s{whole} could be decoded.")

    def _ends_early(self, clock: float) -> bool:
        """`clock` is the time at which the last packet of any track ends."""
        if self._kind in ("matroska", "flv"):  # these state one duration, for all their tracks
            return clock < (self._container.duration or 0) / av.time_base - 0.5
        if self._kind == "ogg":  # the last page has a flag, and its header ends with the sizes of its parts
            page = self._file.tail[self._file.tail.rfind(b"OggS\0") :]
            return len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
        return self._file.size() + _SLACK < self._stated_size


def _stated_size(kind: str, head: bytes) -> int:
    """In bytes, or 0 if the header does not say."""
    field = re.search(_SIZE_FIELDS[kind], head, re.DOTALL) if kind in _SIZE_FIELDS else None
    size = int.from_bytes(field[1], "big" if kind in ("aiff", "caf", "mp3") else "little") if field else 0
    return size if size < _OPEN_ENDED else 0


def _blocks(stack: contextlib.ExitStack, track: _Track) -> Generator[Any]:
    with stack, _reading(track.name):
        yield None
        yield from mixed(converted(track.frames()), track.name)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except av.FFmpegError as error:
        problem = "is not audio or video in a format that modelyard reads, or it is empty or cut short"
        raise InputError(f"{name} {problem}.") from error
    except (OSError, ValueError) as error:
        if "://" in name:
            raise InputError(f"{name} is a URL, and only local audio is read. Download it first.") from error
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
