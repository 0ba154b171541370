"""One audio track of a container: its frames in step with the clock, and whether any of them are missing."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import av

from modelyard.errors import InputError, warn
from modelyard.preprocessors.audio.clock import Clock
from modelyard.preprocessors.audio.excerpts import Excerpt
from modelyard.preprocessors.audio.log_mel import RATE
from modelyard.preprocessors.audio.readers import Reader
from modelyard.preprocessors.audio.signals import RATES

# The others hold no timestamps. FFmpeg makes some up, which are wrong once the sampling rate changes.
_HAVE_A_CLOCK = ("asf", "avi", "flv", "matroska", "mov", "mpeg", "mpegts", "ogg")
_MAY_BE_SPLICED = ("mpeg", "mpegts", "ogg")
_SEEK_EXACTLY = ("aiff", "flac", "matroska", "mov", "mp3", "w64", "wav")
_RUN_UP = 2  # seconds before an excerpt, in which a decoder settles

# FFmpeg works out the duration of these from the file's size, so one that is cut short passes for a shorter one.
_TIMED_BY_SIZE = ("aac", "ac3", "amr", "asf", "caf", "eac3", "mp3", "w64", "wav")
_TIMED_BY_ENDS = ("mpeg", "mpegts")  # or from the first and last timestamps
_ONE_DURATION = ("flv", "matroska")  # these state one, for all their tracks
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

# The samples in these are one block, whose size a recorder writes from time to time, or only when it is closed.
_ONE_BLOCK = ("aiff", "au", "caf", "nistsphere", "w64", "wav")
# What may rightly follow that block: padding, and then a tag, or a chunk's name with its size or the rest of its GUID.
_TRAILER = re.compile(rb"\0{0,7}(ID3|TAG|APETAGEX|(?!RIFF|FORM)[\w ]{4}(...\0|\0|..\xd3\x11|..\xcf\x11))", re.DOTALL)
_SMALL_TAG = 4096  # bytes

_MOST_LISTED = 16  # tracks, in a message


class Track:
    def __init__(self, name: str, file: Reader, container: Any, excerpt: Excerpt) -> None:
        self.name, self._file, self._container, self._excerpt = name, file, container, excerpt
        self._stream = _chosen(container, excerpt.track, name)
        self._kind = container.format.name.partition(",")[0]
        self._stated_size, file.head = _stated_size(self._kind, bytes(file.head or b"")), None
        self._origin = (container.start_time or 0) / av.time_base
        self._clock = Clock(self._origin, splices=self._kind in _MAY_BE_SPLICED)
        self._damaged = self._short = False
        self._accounted = 0.0  # the seconds that were decoded, or are known to have no audio
        self._read_to = 0  # bytes

        stream, alone = self._stream, len(container.streams) == 1
        self.guessed = self._kind in _TIMED_BY_SIZE + _TIMED_BY_ENDS and not self._stated_size
        self.duration: float | None = None  # the time at which it ends
        if stream.duration and stream.time_base and self._kind not in _ONE_DURATION:
            late = (stream.start_time or 0) * stream.time_base - self._origin
            self.duration = float(stream.duration * stream.time_base + (late if late > 1 / RATE else 0))
        elif container.duration:
            self.duration = container.duration / av.time_base - max(self._origin, 0)
            self.guessed |= not alone

    def frames(self) -> Iterator[Any]:
        """What can be decoded, and between the frames the samples of silence that the clock calls for, as numbers.

        A damaged part is passed over, and reported at the end.
        """
        clock, end, sought = self._clock, self._excerpt.end, self._seek()
        for frame in self._decoded():
            if frame.rate not in RATES:
                raise InputError(f"{self.name} claims a sampling rate of {frame.rate:,} Hz.")
            seconds, first = frame.samples / frame.rate, not clock.reached
            shift = clock.place(frame.time if sought or self._kind in _HAVE_A_CLOCK else None, seconds, sought=sought)
            # Sound may pause under a picture. With nothing else in the file, a gap is a part that went missing.
            self._accounted += seconds + (shift if first or len(self._container.streams) > 1 else 0)
            sought = False
            if shift:
                yield round(shift * RATE)
            yield frame
            if end is not None and clock.reached > end:
                break
        else:
            self._check_whole()
        self._report()

    def _seek(self) -> bool:
        """Skip most of what comes before the excerpt, where that can be done exactly. It then counts as a gap."""
        target = min(self._excerpt.start, self.duration or 0) - _RUN_UP
        if target < _RUN_UP or self._kind not in _SEEK_EXACTLY or not self._file.seekable():
            return False
        with contextlib.suppress(av.FFmpegError):  # the first frame's timestamp says where it got to
            self._container.seek(int((self._origin + target) / self._stream.time_base), stream=self._stream)
        return True

    def _decoded(self) -> Iterator[Any]:
        corrupt = False
        try:
            for packet in self._packets():
                if packet.size:  # the last one is often short, and so is marked as corrupt in a sound file too
                    self._damaged, corrupt = self._damaged or corrupt, packet.is_corrupt
                try:
                    yield from self._stream.decode(packet)
                except av.FFmpegError:
                    self._damaged = True
        except av.FFmpegError:  # with a length, that decides: this may be a tag after the audio
            self._damaged |= self.guessed or self.duration is None
        except IndexError:  # PyAV's, once it has flushed this track, for a track that was not in the header
            pass

    def _packets(self) -> Iterator[Any]:
        for packet in self._container.demux():
            if packet.pts is not None and packet.stream.type != "data":
                start = packet.pts * (tick := float(packet.time_base))
                self._clock.see(packet.stream.index, start, start + (packet.duration or 0) * tick)
            if packet.stream.index != self._stream.index:
                continue
            if packet.size:
                self._read_to = (packet.pos or self._read_to) + packet.size
            elif self._kind in _ONE_BLOCK and self._read_to:  # the empty packet that ends the track
                yield from self._unstated()
            yield packet

    def _unstated(self) -> Iterator[Any]:
        """The samples past the size in the header, which a recorder that was killed leaves behind."""
        file, codec = self._file, self._stream.codec_context
        if (more := file.size() - self._read_to) <= _SLACK:
            return
        if file.seekable():
            file.seek(self._read_to)
            if _TRAILER.match(following := file.read(_SLACK)):
                return
            if codec.name.startswith("pcm_") and not following.startswith((b"RIFF", b"FORM")):
                file.seek(self._read_to)
                size = 24 * 1024 * codec.layout.nb_channels  # whole samples, of any width
                while data := b"".join(_pieces(file, size)):
                    yield av.Packet(data)
                return
        if file.size() > max(self._stated_size, self._read_to) + _SMALL_TAG:
            warn(f"{self.name} goes on for {more:,} bytes past the end that its header states. They were not read.")

    def _check_whole(self) -> None:
        stated = None if self.guessed else self.duration
        self._short = stated is not None and self._accounted < 0.998 * stated - 0.25
        self._damaged |= self._short or self._ends_early()

    def _report(self) -> None:
        if self._clock.lost:
            warn(f"The timestamps of {self.name} jump by more than a gap can last. The times after that leave it out.")
        if self._damaged and not self._accounted:
            raise InputError(f"{self.name} is damaged or cut short: none of its audio can be decoded.")
        if self._damaged:
            whole = f" of the {self.duration:.1f} s that it states" if self._short else ""
            warn(f"{self.name} seems to be damaged or cut short. {self._accounted:.1f} s{whole} could be decoded.")

    def _ends_early(self) -> bool:
        if self._kind in _ONE_DURATION:
            return self._clock.latest < (self._container.duration or 0) / av.time_base - 0.5
        if self._kind == "ogg":  # the last page has a flag, and its header ends with the sizes of its parts
            page = self._file.tail[self._file.tail.rfind(b"OggS\0") :]
            return len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
        return self._file.size() + _SLACK < self._stated_size


def _chosen(container: Any, wanted: int | str | None, name: str) -> Any:
    tracks = container.streams.audio
    labels = [[each.metadata[key] for key in ("language", "title") if key in each.metadata] for each in tracks]
    found: list[Any]
    if wanted is None:  # FFmpeg passes over a track that has no packet near the start
        found = [container.streams.best("audio") or next(iter(tracks), None)]
    elif isinstance(wanted, int):
        found = tracks[wanted : wanted + 1]
    else:
        found = [each for each, own in zip(tracks, labels, strict=True) if wanted.casefold() in map(str.casefold, own)]
    if tracks and not found:
        listed = (
            " ".join([str(n), *(repr(label[:60]) for label in own)]) for n, own in enumerate(labels[:_MOST_LISTED])
        )
        raise InputError(f"{name} has no audio track {wanted!r}. It has: {', '.join(listed)}.")
    if not tracks or found[0].codec_context is None:
        raise InputError(f"{name} has no audio track that can be decoded.")
    return found[0]


def _pieces(file: Reader, size: int) -> Iterator[bytes]:
    """A read may give fewer bytes than it is asked for."""
    while size and (data := file.read(size)):
        size -= len(data)
        yield data


def _stated_size(kind: str, head: bytes) -> int:
    """In bytes, or 0 if the header does not say."""
    field = re.search(_SIZE_FIELDS[kind], head, re.DOTALL) if kind in _SIZE_FIELDS else None
    size = int.from_bytes(field[1], "big" if kind in ("aiff", "caf", "mp3") else "little") if field else 0
    return size if size < _OPEN_ENDED else 0
