"""Samples of any type, rate and channel count, to the mono floats at 16 kHz that a model hears."""

import numbers
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from modelyard.errors import InputError
from modelyard.preprocessors.audio.excerpts import Excerpt
from modelyard.preprocessors.audio.log_mel import RATE, Samples

MAX_CHANNELS = 8  # of an array, whose shorter axis is taken for its channels
MAX_LEVEL = 100  # of float samples, where 1 is full scale
RATES = range(1000, 768_001)
LIVE_BLOCK = RATE // 10  # samples: converted audio waits until it fills a block


class Recording(NamedTuple):
    name: str  # for messages
    blocks: Generator[Samples]
    duration: float | None  # the time at which it ends, where that is known ahead
    guessed: bool = False  # whether `duration` is an estimate
    offset: int = 0  # the samples before its first, if it is an excerpt

    def head(self, count: int) -> Samples:
        """The first samples. The rest is never read."""
        blocks = [np.zeros(0, np.float32)]
        with closing(self.blocks):
            while sum(map(len, blocks)) < count and (block := next(self.blocks, None)) is not None:
                blocks.append(block)
        return np.concatenate(blocks)[:count]


def from_array(array: Any, rate: Any, excerpt: Excerpt) -> Recording:
    name, rate, samples = "The audio array", _checked_rate(rate), _frames_by_channels(array)
    _refuse_track(name, excerpt)
    excerpt.check_start(len(samples) / rate, name)
    end = excerpt.ending(len(samples) / rate)
    samples = samples[round(excerpt.start * rate) : round(end * rate)]
    return Recording(name, _heard([samples], rate, name), end, offset=excerpt.offset)


def from_blocks(blocks: Iterable[tuple[Any, Any]], excerpt: Excerpt) -> Recording:
    """Each block is an array and its rate. None is read before it is needed, or held after the next is asked for."""
    name = "The live audio"
    _refuse_track(name, excerpt)

    def arrays(alike: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
        channels = None
        for array, _ in alike:
            yield (samples := _frames_by_channels(array, channels))
            channels = samples.shape[1] if len(samples) else channels

    def whole() -> Iterator[Samples]:
        for rate, alike in groupby(blocks, lambda block: _checked_rate(block[1])):
            yield from _heard(arrays(alike), rate, name)

    def wanted() -> Generator[Samples]:
        position = excerpt.offset
        for block in excerpt.of(whole(), name):
            yield block
            if excerpt.end is not None and (position := position + len(block)) >= round(excerpt.end * RATE):
                return

    return Recording(name, wanted(), None, offset=excerpt.offset)


def _heard(arrays: Iterable[Any], rate: int, name: str) -> Generator[Samples]:
    """From [frames, channels] arrays, a second or less at a time."""
    mono = mixed((_scaled(each[start : start + rate]) for each in arrays for start in range(0, len(each), rate)), name)
    return mono if rate == RATE else _resampled(mono, rate)


def _checked_rate(rate: Any) -> int:
    if not isinstance(rate, numbers.Real) or rate not in RATES:
        raise InputError(f"sampling_rate must be a whole number from {RATES[0]:,} to {RATES[-1]:,}, not {rate!r}.")
    return round(float(rate))


def _refuse_track(name: str, excerpt: Excerpt) -> None:
    if excerpt.track:
        raise InputError(f"{name} has no track {excerpt.track!r}. Only a file can have several.")


def mixed(blocks: Iterable[Samples], name: str) -> Generator[Samples]:
    """Average the channels of [frames, channels] blocks. A channel that mirrors the loudest is turned over first."""
    products = np.zeros((0, 0))
    for block in blocks:
        if not np.abs(block).max(initial=0) <= MAX_LEVEL:
            raise InputError(f"{name} has samples that are not finite, or far outside -1 to 1. Scale them to that.")
        if block.shape[1] == 1:
            yield block[:, 0]
            continue
        if len(products) != block.shape[1]:
            products = np.zeros((block.shape[1],) * 2)
        products += np.einsum("ti,tj->ij", block, block)
        energies = products.diagonal()
        loudest = energies.argmax()
        mirrors = products[loudest] < -0.5 * np.sqrt(energies * energies[loudest])
        yield np.einsum("ti,i->t", block, np.where(mirrors, -1, 1).astype(np.float32) / len(products))


def converted(frames: Iterable[Any], size: int = LIVE_BLOCK) -> Iterator[Samples]:
    """PyAV's frames, as [frames, channels] floats at 16 kHz. A stream may change its form midway.

    A number among them stands for that many samples of silence or, if it is negative, for samples to leave out.
    """
    import av

    shift = 0
    for form, alike in groupby(frames, _form):
        if form is None:
            shift = sum(alike)
            yield from (np.zeros((min(left, RATE), 1), np.float32) for left in range(shift, 0, -RATE))
            continue
        resampler = av.AudioResampler("flt", rate=RATE, frame_size=size)
        for frame in _ended(alike):
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1).astype(np.float32, copy=False)[max(-shift, 0) :]
                shift = 0


def _form(frame: Any) -> tuple[str, str, int] | None:
    return None if isinstance(frame, int) else (frame.format.name, frame.layout.name, frame.rate)


def _ended(frames: Iterable[Any]) -> Iterator[Any]:
    for frame in frames:
        frame.pts = None  # a gap has become silence by now
        yield frame
    yield None


def _resampled(blocks: Iterable[Samples], rate: int) -> Generator[Samples]:
    import av

    def frame_of(block: Samples) -> Any:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block)[None], "flt", "mono")
        frame.rate = rate
        return frame

    return (block[:, 0] for block in converted(map(frame_of, blocks)))


def _frames_by_channels(array: Any, channels: int | None = None) -> Any:
    """`channels` are those of the block before, which tell the axes of a very short one apart."""
    try:
        samples = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The audio is not an array of samples: {error}") from error
    if samples.dtype.kind != "f" and samples.dtype.name not in ("uint8", "int16", "int32"):
        raise InputError(f"Audio samples are floats, int16, int32 or uint8; not {samples.dtype}.")
    if samples.ndim == 1 or not samples.size:
        return samples.reshape(-1, 1)
    if samples.shape[1:] == (channels,):
        return samples
    if samples.ndim != 2 or not (1 in samples.shape or min(samples.shape) <= MAX_CHANNELS < max(samples.shape)):
        raise InputError(
            f"An audio array of shape {samples.shape} is ambiguous. Give one axis of samples, and at most one of up to "
            f"{MAX_CHANNELS} channels. Several clips go in a list."
        )
    return samples if samples.shape[0] > samples.shape[1] else samples.T


def _scaled(block: Any) -> Samples:
    floats: Samples = block.astype(np.float32)
    if block.dtype.kind != "f":
        floats /= 2 ** (8 * block.itemsize - 1)
        floats -= block.dtype.kind == "u"
    return floats
