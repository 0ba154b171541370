"""A sample's place is its time on the container's clock, in whichever track and range is asked for."""

import functools
import io
import wave

import numpy as np
import pytest

from modelyard.errors import ConfigError, InputError, ModelyardWarning
from modelyard.preprocessors.audio import Excerpt, open_audio
from modelyard.preprocessors.audio.clock import Clock
from tests.speech.scripted import beeps, words
from tests.speech.sounds import FORMS, RATE, Pipe, assert_in_order, decoded, encoded, silence, speech, speech_as, video

VIDEOS = ["video.flv", "video.mkv", "video.mp4", "video.mpg", "video.ts"]


def phrase(number):
    return np.concatenate([silence(1), beeps([number]), silence(1)])


def starts(result):
    return [segment["start"] for segment in result["segments"]]


@pytest.mark.parametrize("piped", [False, True], ids=["file", "pipe"])
@pytest.mark.parametrize("name", VIDEOS)
def test_sound_that_starts_late_pauses_and_ends_early_keeps_its_times(scripted, name, piped):
    content = video(name, [({}, {4: phrase(10), 42: phrase(20)})], 50)
    result = scripted(Pipe(content) if piped else content)
    assert (result["text"], starts(result)) == ("10 20", pytest.approx([5, 43], abs=0.15))


@pytest.mark.parametrize("name", ["video.mkv", "video.mp4", "video.ts"])
def test_time_counts_from_where_a_player_starts(scripted, name):
    content = video(name, [({}, {12: phrase(10)})], 16, origin=5000)
    assert starts(scripted(content)) == starts(scripted(content, start=10)) == pytest.approx([13], abs=0.15)


@pytest.mark.parametrize("origin", [0, 900])
def test_broadcasts_that_are_joined_go_on_without_a_gap(scripted, origin):
    parts = [video("video.ts", [({}, {0: phrase(number)})], 3, origin) for number, origin in [(10, 50), (20, origin)]]
    assert starts(scripted(b"".join(parts))) == pytest.approx([1, 4], abs=0.15)


def test_a_gap_of_hours_is_not_believed(scripted):
    content = video("video.mkv", [({}, {0: phrase(10), 10**6: phrase(20)})], 1)
    with pytest.warns(ModelyardWarning, match="timestamps of The audio jump"):
        result = scripted(content)
    assert (result["text"], result["duration"]) == ("10 20", pytest.approx(6, abs=0.1))


@pytest.mark.parametrize("speed", [0.995, 1.005])
def test_a_sound_card_that_drifts_stays_in_step(speed):
    clock = Clock(7, splices=False)
    for number in range(10_000):
        clock.place(7 + number * 0.02 * speed, 0.02)
        assert clock.reached == pytest.approx((number + 1) * 0.02 * speed, abs=0.11)


def test_timestamps_that_stand_still_cost_no_word():
    clock = Clock(0, splices=False)
    shifts = [clock.place(0, 0.02) for _ in range(5000)]
    assert (min(shifts), max(shifts), clock.reached >= 98) == (-0.02, 0, True)


@functools.cache
def dubbed():
    tracks = [({"language": "eng"}, {0: phrase(10)}), ({"language": "ger", "title": "Commentary"}, {2: phrase(20)})]
    return video("video.mkv", tracks, 6)


@pytest.mark.parametrize("track", [1, "1", "ger", "commentary"])
def test_a_track_is_chosen_by_number_language_or_title(scripted, track):
    result = scripted(dubbed(), track=track)
    assert (result["text"], starts(result)) == ("20", pytest.approx([3], abs=0.05))
    assert scripted(dubbed())["text"] == scripted(dubbed(), track=0)["text"] == "10"


@pytest.mark.parametrize("track", [2, "fre"])
def test_a_missing_track_is_refused_with_those_that_exist(scripted, track):
    with pytest.raises(InputError, match=f"no audio track {track!r}. It has: 0 'eng', 1 'ger' 'Commentary'."):
        scripted(dubbed(), track=track)
    with pytest.raises(InputError, match="array has no track"):
        scripted(phrase(1), track=track)


@pytest.mark.parametrize("name", FORMS)
def test_a_range_is_that_part_of_the_whole(name):
    content = speech_as(name)
    expected = decoded(content)[int(4.5 * RATE) : 6 * RATE]
    for source in (content, Pipe(content)):
        part = np.concatenate(list(open_audio(source, Excerpt(start=4.5, end=6)).blocks))
        overlap = np.fft.irfft(np.fft.rfft(part, 2**16) * np.fft.rfft(expected, 2**16).conj())
        assert len(part) == len(expected)
        within = 0.03 if isinstance(source, Pipe) else 0.002  # in a pipe, FFmpeg cannot tell an MP3's delay
        assert np.roll(overlap, int(within * RATE))[: int(2 * within * RATE)].max() > 0.9 * (expected**2).sum()


def test_a_range_reads_little_of_a_long_file():
    class Counted(io.BytesIO):
        count = 0

        def read1(self, size):
            self.count += size
            return super().read1(size)

    file = Counted(encoded(beeps(range(300)), FORMS["16-bit.wav"]))
    assert sum(map(len, open_audio(file, Excerpt(start=200, end=205)).blocks)) == 5 * RATE
    assert file.count < len(file.getvalue()) / 8


@pytest.mark.parametrize("form", [np.asarray, lambda samples: encoded(samples, FORMS["a.flac"])], ids=["array", "file"])
def test_a_range_has_the_times_of_the_whole(scripted, form):
    audio = form(beeps(range(100)))
    result = scripted(audio, start="0:30", end="0:01:10,0")
    assert (result["text"], starts(result), result["duration"]) == (words(range(30, 70)), list(range(30, 70)), 70)
    assert_in_order(result)
    first, *_, last = scripted.stream_generate(audio, start=30, end=70)
    assert (first["duration"], last["segments"]) == (70, result["segments"])
    assert scripted(audio, start=98, end=500)["text"] == "98 99"
    assert scripted(audio, end=2, max_duration=2)["text"] == "0 1"
    for options, message in [({"start": 100}, "no audio from 100 s on"), ({"start": 90, "max_duration": 50}, "limit")]:
        with pytest.raises(InputError, match=message):
            scripted(audio, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"start": 5, "end": 5}, "must come after"), ({"start": -1}, "start"), ({"end": "1:75"}, "looks like 1:30")],
)
def test_a_wrong_range_is_refused(scripted, options, message):
    with pytest.raises(ConfigError, match=message):
        scripted(phrase(1), **options)


def killed(name):
    """A file whose header was last brought up to date after two seconds."""
    early, whole = encoded(speech()[: 2 * RATE], FORMS[name]), speech_as(name)
    header = 256  # and some samples, which are the same in both
    return early[:header] + whole[header:]


@pytest.mark.parametrize(
    "name", ["8-bit.wav", "16-bit.wav", "24-bit.wav", "float.wav", "a.aiff", "a.au", "a.caf", "a.w64"]
)
def test_samples_past_the_size_in_the_header_are_read(name):
    np.testing.assert_array_equal(decoded(killed(name)), decoded(speech_as(name)))


def test_samples_past_the_header_that_cannot_be_read_are_named():
    for source in (Pipe(killed("16-bit.wav")), speech_as("16-bit.wav") + speech_as("8-bit.wav")):
        with pytest.warns(ModelyardWarning, match="past the end that its header states"):
            decoded(source)


@pytest.mark.parametrize("tag", [b"LIST\x00\x80\0\0", b"id3 \x00\x80\0\0", b"ID3\x03\0\0\0\x02"])
def test_a_tag_after_the_samples_is_not_sound(tag):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(bytes(2 * RATE))
    assert len(decoded(file.getvalue() + tag + np.random.default_rng(0).bytes(2**15))) == RATE
