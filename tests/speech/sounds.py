"""Signals, and the files that hold them."""

import functools
import io
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from modelyard.preprocessors.audio.preprocessor import open_audio

RATE = 16_000
EXAMPLE = Path(__file__).parents[2] / "examples" / "speech.flac"


class Form(NamedTuple):
    container: str
    codec: str
    rate: int = RATE
    layout: str = "mono"
    video: str | None = None


FORMS = {
    "8-bit.wav": Form("wav", "pcm_u8"),
    "16-bit.wav": Form("wav", "pcm_s16le"),
    "24-bit.wav": Form("wav", "pcm_s24le", 44_100, "stereo"),
    "32-bit.wav": Form("wav", "pcm_s32le", 48_000),
    "float.wav": Form("wav", "pcm_f32le"),
    "mu-law.wav": Form("wav", "pcm_mulaw", 8000),
    "a.aac": Form("adts", "aac"),
    "a.ac3": Form("ac3", "ac3", 32_000),
    "a.aiff": Form("aiff", "pcm_s16be", 22_050),
    "a.au": Form("au", "pcm_s16be"),
    "a.caf": Form("caf", "pcm_s16le"),
    "a.flac": Form("flac", "flac"),
    "a.m4a": Form("ipod", "aac"),
    "a.mp3": Form("mp3", "libmp3lame", 44_100, "stereo"),
    "a.opus": Form("opus", "libopus", 48_000),
    "a.w64": Form("w64", "pcm_s16le"),
    "a.webm": Form("webm", "libopus", 48_000),
    "a.wma": Form("asf", "wmav2"),
    "a.wv": Form("wv", "wavpack"),
    "video.avi": Form("avi", "pcm_s16le", video="mpeg4"),
    "video.flv": Form("flv", "libmp3lame", 22_050, video="flv"),
    "video.mkv": Form("matroska", "flac", video="mpeg4"),
    "video.mp4": Form("mp4", "aac", video="mpeg4"),
    "video.mpg": Form("mpeg", "mp2", 32_000, video="mpeg1video"),
    "video.ts": Form("mpegts", "mp2", 32_000, video="mpeg1video"),
}


def decoded(source):
    return np.concatenate([np.zeros(0, np.float32), *open_audio(source).blocks])


@functools.cache
def speech():
    return decoded(EXAMPLE)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


def babble(seconds, seed=0):
    """Noise that rises and falls as syllables do, and never pauses."""
    loudness = 0.55 + 0.45 * np.sin(np.arange(round(seconds * RATE), dtype=np.float32) * 8 * np.pi / RATE)
    return noise(seconds, 0.1, seed) * loudness


def encoded(samples, form, *, live=False, **options):
    """`samples` are [frames], or [frames, 2]. A live writer cannot go back to put the length in the header."""
    file = _Unseekable() if live else io.BytesIO()
    with av.open(file, "w", form.container, options) as container:
        audio = container.add_stream(form.codec, form.rate, layout=form.layout)
        if form.codec == "wmav2":
            audio.bit_rate = 32_000
        if form.video:
            video = container.add_stream(form.video, 25, width=16, height=16)
            for number in range(len(samples) * 25 // RATE):
                picture = av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), "yuv420p")
                picture.pts = number
                container.mux(video.encode(picture))
            container.mux(video.encode())
        for start in range(0, len(samples), 1000):
            block = samples[start : start + 1000].reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(block, "flt", "mono" if samples.ndim == 1 else "stereo")
            frame.rate, frame.pts, frame.time_base = RATE, start, Fraction(1, RATE)
            container.mux(audio.encode(frame))
        container.mux(audio.encode())
    return file.getvalue()


def video(name, tracks, seconds, origin=0):
    """Each track has its tags, and maps times to the sound that starts then. The picture runs from `origin`."""
    form, file, packets = FORMS[name], io.BytesIO(), []
    with av.open(file, "w", form.container) as container:
        picture = container.add_stream(form.video, 25, width=16, height=16)
        streams = [container.add_stream(form.codec, form.rate, layout="mono") for _ in tracks]
        for stream, (tags, _) in zip(streams, tracks, strict=True):
            stream.metadata.update(tags)
        frame = av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), "yuv420p")
        for number in range(25 * seconds):
            frame.pts = 25 * origin + number
            packets += picture.encode(frame)
        packets += picture.encode()
        for stream, (_, sounds) in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(np.concatenate(list(sounds.values()))[None], "flt", "mono")
            frame.rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            joints = np.cumsum([0, *map(len, sounds.values())])[:-1] / RATE
            for packet in stream.encode(frame) + stream.encode():
                place = max(np.searchsorted(joints, float(packet.pts * packet.time_base), "right") - 1, 0)
                shift = origin + list(sounds)[place] - joints[place]
                packet.pts = packet.dts = packet.pts + round(shift / float(packet.time_base))
                packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


@functools.cache
def speech_as(name):
    return encoded(speech(), FORMS[name])


class _Unseekable(io.BytesIO):
    def seekable(self):
        return False


class Pipe(io.RawIOBase):
    """Gives a little at a time, and cannot seek."""

    def __init__(self, content, most=4096):
        self.content, self._most = io.BytesIO(content), most

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[: self._most])


def assert_in_order(result):
    """Segments, and their words, follow each other within the recording."""
    times = [0]
    for segment in result["segments"]:
        inner = (word[edge] for word in segment.get("words", ()) for edge in ("start", "end"))
        times += [segment["start"], *inner, segment["end"]]
    times.append(result["duration"])
    assert times == sorted(times)
