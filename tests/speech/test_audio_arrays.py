import numpy as np
import pytest

from modelyard.errors import InputError
from modelyard.preprocessors.audio.preprocessor import open_audio
from tests.speech.sounds import RATE, decoded


def tone(rate=RATE, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(2.5 * rate)) / rate)


TONE = tone()
SAME = {
    "float64": TONE,
    "float16": TONE.astype(np.float16),
    "int16": (TONE * 2**15).astype(np.int16),
    "big-endian int16": (TONE * 2**15).astype(">i2"),
    "int32": (TONE * 2**31).astype(np.int32),
    "uint8": (TONE * 128 + 128).round().astype(np.uint8),
    "(n, 1)": TONE[:, None],
    "(1, n)": TONE[None],
    "(n, 2)": np.stack([1.5 * TONE, 0.5 * TONE], axis=1),
    "(2, n)": np.stack([1.5 * TONE, 0.5 * TONE]),
    "one silent channel": np.stack([0 * TONE, 2 * TONE]),
    "opposite phase": np.stack([TONE, -TONE]),
    "8 kHz": {"array": tone(8000), "sampling_rate": 8000},
    "44.1 kHz int16 stereo": {"array": (np.stack([tone(44_100)] * 2) * 2**15).astype("i2"), "sampling_rate": 44_100.0},
    "a data set's row": {"path": "a.wav", "array": TONE.tolist(), "sampling_rate": np.int64(RATE)},
}


@pytest.mark.parametrize("name", SAME)
def test_arrays_are_scaled_resampled_and_mixed(name):
    samples = decoded(SAME[name])
    assert (samples.dtype, len(samples), open_audio(SAME[name]).duration) == (np.float32, len(TONE), 2.5)
    np.testing.assert_allclose(samples[50:-50], TONE[50:-50], atol=5e-3)


def test_what_16_khz_cannot_hold_is_filtered_out():
    assert np.abs(decoded({"array": tone(48_000, 11_000), "sampling_rate": 48_000})[50:-50]).max() < 1e-3


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (np.zeros((2, 2)), "ambiguous"),
        (np.zeros((80, 3000)), "ambiguous"),
        (np.zeros((1, 2, 100)), "ambiguous"),
        (np.zeros(100, np.int64), "not int64"),
        (TONE * 2**15, "far outside -1 to 1"),
        (np.array([0, np.nan]), "not finite"),
        ({"array": TONE}, "'sampling_rate'"),
        ({"array": [[0.0], []], "sampling_rate": RATE}, "not an array"),
        *[({"array": TONE, "sampling_rate": rate}, "sampling_rate must be") for rate in (16, 8000.5, "16000", None)],
        (0.5, "not float"),
        (np.float32(0.5), "not float32"),
        (None, "not NoneType"),
    ],
)
def test_what_cannot_be_read_one_way_is_refused(audio, message):
    with pytest.raises(InputError, match=message):
        decoded(audio)
