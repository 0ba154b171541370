"""The graph's first part: from a file's bytes to log-mel features."""

import numpy as np

from modelyard.pipelines.tasks.speech.single_file.script import Term
from modelyard.preprocessors.audio.log_mel import LEAST_POWER, RANGE, RATE, LogMel

_HEADER = 44  # bytes: the shortest that a WAV file has, and more than the decoder reads without looking
_SEARCHED = 2**18  # bytes, for a WAV file's format, which may follow its metadata


def samples_of(stream: Term) -> Term:
    """Mono samples at 16 kHz, [1, n], from the bytes of a WAV, FLAC or MP3 file, [1, n]."""
    data = _untagged(stream.reshape(-1))
    data = data.checked(data.size() >= _HEADER, "audio_stream is too short to be an audio file")
    # The decoder would take any further channels for more time.
    data = data.checked(_channels(data) <= 2, "the audio has more than two channels")
    return data.script.op("ai.onnx.contrib:AudioDecoder", data, downsampling_rate=RATE, stereo_to_mono=1)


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


def _begins_with(head: Term, mark: bytes) -> Term:
    return head.cut(0, len(mark)).equals(list(mark)).all()


def _untagged(data: Term) -> Term:
    """Most MP3 files begin with an ID3 tag, which the decoder does not know. Its size has seven bits to a byte."""
    s, head = data.script, data.script.join(data.cut(0, 10).cast(np.int64), [0] * 10)
    has_footer = head.take(5) / 16 % 2
    size = s.op("ReduceSum", head.cut(6, 10) * [2**21, 2**14, 2**7, 1]) + (has_footer + 1) * 10
    return data.cut(s.where(_begins_with(head, b"ID3"), size, 0))


def _channels(data: Term) -> Term:
    """As a WAV or FLAC file states them. MP3 has two at most."""
    s, head = data.script, data.cut(0, _SEARCHED).cast(np.int64).pad(0, 12)
    f, m, t, space = (head.cut(place, place - 12).equals(byte) for place, byte in enumerate(b"fmt "))
    form = s.op("ArgMax", (f & m & t & space).cast(np.int32), keepdims=0)
    of_wav, of_flac = head.take(form + 10) + head.take(form + 11) * 256, head.take(20) / 2 % 8 + 1
    return s.where(_begins_with(head, b"RIFF"), of_wav, s.where(_begins_with(head, b"fLaC"), of_flac, 2))
