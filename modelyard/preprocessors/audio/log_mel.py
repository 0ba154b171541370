"""Whisper's features: the logarithm of the power in each mel band, a hundred times a second."""

import functools
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from modelyard.config import Record

Samples = NDArray[np.float32]

RATE = 16_000
LEAST_POWER = 1e-10
RANGE = 8  # powers of ten below a window's loudest value that are told apart


class LogMel(Record, extra="ignore"):
    """The keys of `preprocessor_config.json`, and the features that they describe."""

    feature_size: PositiveInt = 80
    chunk_length: PositiveInt = 30
    sampling_rate: Literal[16_000] = 16_000
    hop_length: Literal[160] = 160
    n_fft: Literal[400] = 400
    padding_value: Literal[0] = 0
    dither: Literal[0] = 0

    @functools.cached_property
    def taper(self) -> Samples:
        return np.hanning(self.n_fft + 1)[:-1].astype(np.float32)

    @functools.cached_property
    def filters(self) -> Samples:
        """[bands, frequencies]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mel."""
        growth = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, self.feature_size + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
        hertz = np.fft.rfftfreq(self.n_fft, 1 / RATE)
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners], np.float32)

    def __call__(self, samples: Samples) -> Samples:
        """[bands, frames] for one window. A shorter clip is padded with silence, which is not computed."""
        size, hop, half = self.chunk_length * RATE, self.hop_length, self.n_fft // 2
        padded = np.pad(np.pad(samples, (0, min(self.n_fft, size - len(samples)))), half, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.n_fft)[::hop][: size // hop]
        spectrum = np.fft.rfft(frames * self.taper)
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)

        bands = np.zeros((self.feature_size, size // hop), np.float32)
        # Each band covers a few frequencies. A matrix product would also wake NumPy's threads, which then spin.
        for band, weights in zip(bands, self.filters, strict=True):
            covered = np.flatnonzero(weights)
            band[: len(frames)] = (power[covered] * weights[covered, None]).sum(axis=0)
        levels = np.log10(np.maximum(bands, LEAST_POWER))
        features: Samples = (np.maximum(levels, levels.max() - RANGE) + 4) / 4
        return features
