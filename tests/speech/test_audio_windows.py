from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.preprocessors.audio.windows import FRAME, Window, windows
from tests.speech.sounds import RATE, babble, noise, silence, speech

SIZE = 30 * RATE
KINDS = {"speech": babble(70), "silence": silence(70), "hiss": noise(70, 3e-4)}
LENGTHS = st.integers(0, 70 * RATE) | st.integers(0, 3 * RATE) | st.sampled_from([1, FRAME, SIZE - 1, SIZE, SIZE + 1])


def cut(samples, block=RATE):
    return list(windows((samples[start : start + block] for start in range(0, len(samples), block)), SIZE))


def edges(found):
    return [(window.start, window.end) for window in found if len(window.samples)]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(list(KINDS)), LENGTHS), max_size=6), st.integers(1000, 2 * SIZE))
def test_windows_hold_all_speech_once_in_order_however_it_arrives(parts, block):
    samples = np.concatenate([silence(0), *(KINDS[kind][:length] for kind, length in parts)])
    found = cut(samples, block)
    assert edges(found) == edges(cut(samples))
    assert found[-1].end == len(samples) / RATE
    assert all(before.end <= after.start for before, after in pairwise(found))

    covered = np.zeros(len(samples), bool)
    for offset, held in found:
        assert len(held) <= SIZE
        assert np.array_equal(held, samples[offset : offset + len(held)])
        covered[offset : offset + len(held)] = True
    start = 0
    for kind, length in parts:
        if kind == "speech" and length >= 2 * FRAME:
            assert covered[start : start + length].all()
        start += length


@pytest.mark.parametrize(("count", "expected"), [(SIZE - 1, 1), (SIZE, 1), (SIZE + 1, 2)])
def test_a_recording_that_fits_is_one_window(count, expected):
    assert len(edges(cut(KINDS["speech"][:count]))) == expected


@pytest.mark.parametrize("pause", [21.5, 25, 29.3])
def test_the_cut_falls_in_a_pause(pause):
    (_, end), (start, _) = edges(cut(np.concatenate([babble(pause), noise(0.4, 0.01), babble(10)])))
    assert pause < end == start < pause + 0.4


@pytest.mark.parametrize("quiet", ["silence", "hiss"])
def test_long_silences_are_left_out(quiet):
    gap = KINDS[quiet][: 40 * RATE]
    found = edges(cut(np.concatenate([gap, babble(5), gap, gap, babble(3), gap])))
    np.testing.assert_allclose(found, [(39.5, 45.5), (124.5, 128.5)], atol=0.1)


def test_faint_speech_is_not_taken_for_silence():
    assert edges(cut(babble(10) / 100)) == [(0, 10)]


def test_a_quiet_speaker_after_a_loud_one_is_speech_and_a_change_of_noise_is_not():
    def until(*parts):
        return Window(0, np.concatenate([speech(), *parts])).speech_remains_until() / 50

    length = len(speech()) / RATE
    assert until(speech() / 30) > 2 * length - 2
    assert until(noise(3, 1e-4), noise(3, 3e-3), noise(3, 1e-4)) < length
