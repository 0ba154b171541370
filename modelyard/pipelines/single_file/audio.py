"""The graph's first part: from a file's bytes to log-mel features."""

import numpy as np

from modelyard.pipelines.single_file.script import Term
from modelyard.preprocessors.log_mel import LEAST_POWER, RANGE, RATE, LogMel

_HEADER = 44  # bytes: the shortest that a WAV file has, and more than the decoder reads without looking


def samples_of(stream: Term) -> Term:
    """Mono samples at 16 kHz, [1, n], from the bytes of a WAV, FLAC or MP3 file, [1, n]."""
    stream = stream.checked(stream.size(1) >= _HEADER, "audio_stream is too short to be an audio file")
    # The decoder would take any further channels for more time.
    stream = stream.checked(_channels(stream.reshape(-1)) <= 2, "the audio has more than two channels")
    return stream.script.op("ai.onnx.contrib:AudioDecoder", stream, downsampling_rate=RATE, stereo_to_mono=1)


def features_of(samples: Term, log_mel: LogMel) -> Term:
    """What `log_mel` gives, [1, bands, frames]. The Fourier transform is a strided convolution."""
    s, size, half = samples.script, log_mel.chunk_length * RATE, log_mel.n_fft // 2
    samples = samples.checked(samples.size(1) <= size, f"the audio is longer than {log_mel.chunk_length} seconds")
    window = samples.pad(0, s.constant([size]) - samples.size(1), axis=1)
    mirrored = s.op("Pad", window, [0, half, 0, half], mode="reflect").reshape(1, 1, -1)

    waves = np.fft.rfft(np.diag(log_mel.taper.astype(float))).T
    parts = s.op("Conv", mirrored, np.concatenate([waves.real, waves.imag])[:, None], strides=[log_mel.hop_length])
    parts = parts.cut(stop=size // log_mel.hop_length, axis=2)
    bands = s.op("MatMul", np.tile(log_mel.filters, 2), parts * parts)
    levels = s.op("Log", s.op("Max", bands, LEAST_POWER)) / np.log(10)
    return (s.op("Max", levels, s.op("ReduceMax", levels) - float(RANGE)) + 4.0) / 4.0


def _channels(data: Term) -> Term:
    """As a FLAC or WAV file states them. MP3 has two at most."""
    s = data.script
    head = data.cut(stop=4096).cast(np.int64)
    padded = head.pad(0, 12)

    def is_at_each_place(mark: bytes) -> Term:
        found = [padded.cut(place, place - 12).equals(byte) for place, byte in enumerate(mark)]
        return found[0] & found[1] & found[2] & found[3]

    form = is_at_each_place(b"fmt ")
    of_wav = padded.take(s.op("ArgMax", form.cast(np.int32), keepdims=0) + 10) * form.any().cast(np.int64)
    of_flac = (head.take(20) / 2 % 8 + 1) * is_at_each_place(b"fLaC").take(0).cast(np.int64)
    return s.where(is_at_each_place(b"RIFF").take(0), of_wav, of_flac)
