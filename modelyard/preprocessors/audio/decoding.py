"""Decodes paths, bytes, files and pipes with PyAV. FFmpeg gets a nameless open file, and may open nothing by itself."""

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import av

from modelyard.errors import InputError
from modelyard.preprocessors.audio.excerpts import Excerpt
from modelyard.preprocessors.audio.log_mel import RATE
from modelyard.preprocessors.audio.readers import open_reader
from modelyard.preprocessors.audio.signals import LIVE_BLOCK, Recording, converted, mixed
from modelyard.preprocessors.audio.tracks import Track

# Containers that hold their own samples. Playlists and the like, which name other files, are left out.
_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,w64,wav,wv"
_LOCAL_ONLY = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# FFmpeg studies seconds of a stream before it gives any. A pipe may be live, and these headers tell all that it needs.
_PLAIN_HEADERS, _AT_ONCE = (b"RIFF", b"RF64", b".snd"), {"analyzeduration": "100000", "max_probe_packets": "1"}


def from_file(source: Any, excerpt: Excerpt) -> Recording:
    """`source` is a path, bytes or a binary file. It is opened here, so that a wrong one fails before any work."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    name = os.fsdecode(name)[:300] if isinstance(name, str | os.PathLike) else "The audio"
    with contextlib.ExitStack() as stack:
        with _reading(name):
            file: Any = open_reader(source, stack)
            options = _LOCAL_ONLY | (_AT_ONCE if file.opening.startswith(_PLAIN_HEADERS) else {})
            container = stack.enter_context(av.open(file, "r", container_options=options, metadata_errors="ignore"))
        track = Track(name, file, container, excerpt)
        blocks = _blocks(stack.pop_all(), track, excerpt, RATE if file.seekable() else LIVE_BLOCK)
    next(blocks)  # now closing or dropping it closes the file
    duration = track.duration if file.seekable() else None  # a pipe may be live, and then its header is no promise
    return Recording(name, blocks, duration and excerpt.ending(duration), track.guessed, excerpt.offset)


def _blocks(stack: contextlib.ExitStack, track: Track, excerpt: Excerpt, size: int) -> Generator[Any]:
    with stack, _reading(track.name):
        yield None
        yield from excerpt.of(mixed(converted(track.frames(), size), track.name), track.name)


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
