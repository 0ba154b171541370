"""Long recordings, made of clips."""

import random
import wave
from collections.abc import Iterable, Sequence
from pathlib import Path

import av
import numpy as np

from benchmarks.data import Clip

RATE = 16_000


def join(clips: Iterable[Clip], path: Path, seconds: float = float("inf")) -> Clip:
    """Write the clips end to end, until they run out or `seconds` have passed."""
    texts = []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for clip in clips:
            if file.tell() >= seconds * RATE:
                break
            with av.open(clip.path) as container:
                resampler = av.AudioResampler("s16", "mono", RATE)
                frames = (each for frame in [*container.decode(audio=0), None] for each in resampler.resample(frame))
                file.writeframes(b"".join(frame.to_ndarray().tobytes() for frame in frames))
            texts.append(clip.text)
        return Clip(str(path), file.tell() / RATE, " ".join(texts))


def samples_of(path: str) -> np.ndarray:
    with av.open(path) as container:
        resampler = av.AudioResampler("flt", "mono", RATE, frame_size=RATE)
        frames = (each for frame in [*container.decode(audio=0), None] for each in resampler.resample(frame))
        return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def shuffled(clips: Sequence[Clip], seed: int) -> list[Clip]:
    return random.Random(seed).sample(clips, len(clips))
