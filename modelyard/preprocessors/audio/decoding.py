"""Decodes audio and video files with PyAV. FFmpeg is handed an open file, and may open nothing by itself."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import av

from modelyard.errors import InputError, warn
from modelyard.preprocessors.audio.containers import duration_is_guessed, is_cut_short
from modelyard.preprocessors.audio.signals import RATES, Recording, converted, mixed
from modelyard.preprocessors.audio.sources import Pipe, Seekable, name_of, opened

# Containers that hold their own samples. Playlists and the like, which name other files, are left out.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_LOCAL_ONLY = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


def from_file(source: Any) -> Recording:
    """`source` is a path, bytes or a binary file. It is opened here, so that a wrong one fails before any work."""
    name = name_of(source)
    with contextlib.ExitStack() as stack:
        with _reading(name):
            file: Any = opened(source, stack)
            container = stack.enter_context(av.open(file, "r", container_options=_LOCAL_ONLY, metadata_errors="ignore"))
        track = _Track(name, file, container)
        blocks = _blocks(stack.pop_all(), track)
    next(blocks)  # now closing or dropping it closes the file
    if isinstance(file, Pipe):  # it may be live, and then its header is no promise
        return Recording(name, blocks, None)
    return Recording(name, blocks, track.duration, track.guessed)


class _Track:
    def __init__(self, name: str, file: Seekable | Pipe, container: Any) -> None:
        self.name, self._file, self._container = name, file, container
        self._stream = stream = container.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{name} has no audio track that can be decoded.")
        self._kind = container.format.name.partition(",")[0]
        self.guessed = duration_is_guessed(self._kind, file.head)
        self.duration: float | None = None
        if stream.duration and stream.time_base:
            self.duration = float(stream.duration * stream.time_base)
        elif container.duration and len(container.streams) == 1:
            self.duration = container.duration / av.time_base

    def frames(self) -> Iterator[Any]:
        """What can be decoded. A damaged part is passed over, and reported at the end."""
        stated = None if self.guessed else self.duration
        seconds, damaged, corrupt = 0.0, False, False
        try:
            for packet in self._container.demux(self._stream):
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
        if damaged or short or is_cut_short(self._kind, self._file.head, *self._file.end()):
            if not seconds:
                raise InputError(f"{self.name} is damaged or cut short: none of its audio can be decoded.")
            whole = f" of the {stated:.1f} s that it states" if short else ""
            warn(f"{self.name} seems to be damaged or cut short. {seconds:.1f} s{whole} could be decoded.")


def _blocks(stack: contextlib.ExitStack, track: _Track) -> Generator[Any, None, None]:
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
