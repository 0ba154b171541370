import html
import io

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.subtitles import to_srt, to_vtt

SEGMENTS = [
    {"start": 0.0, "end": 59.9996, "text": " Hello,\n\n world. "},
    {"start": 60.0, "end": 61.0, "text": " \n"},
    {"start": 3661.25, "end": 360_000.0, "text": "<i>你好</i> & a --> b"},
]


def test_srt():
    assert to_srt(SEGMENTS) == (
        "1\n00:00:00,000 --> 00:01:00,000\nHello, world.\n\n2\n01:01:01,250 --> 100:00:00,000\n<i>你好</i> & a → b\n\n"
    )


def test_vtt():
    assert to_vtt(SEGMENTS) == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nHello, world.\n\n"
        "01:01:01.250 --> 100:00:00.000\n&lt;i&gt;你好&lt;/i&gt; &amp; a --&gt; b\n\n"
    )


def test_silence_is_a_file_with_no_cues():
    assert (to_srt([]), to_vtt([])) == ("", "WEBVTT\n\n")


PIECES = ["a", "é", "1", " ", "\n", "\r\n", "\u2028", "<b>", "&amp;", "-->", "NOTE", "00:00:01,000 --> 00:00:02,000"]
CUES = st.tuples(st.integers(1, 10**7), st.lists(st.sampled_from(PIECES), max_size=8).map("".join).filter(str.strip))


@pytest.mark.parametrize(
    ("write", "name", "restore"),
    [(to_srt, "srt", lambda text: text.replace("→", "-->")), (to_vtt, "webvtt", html.unescape)],
)
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(CUES, min_size=1, max_size=5))
def test_ffmpeg_reads_back_every_cue_whatever_its_text(write, name, restore, cues):
    expected, segments, start = [], [], 0
    for length, text in cues:
        expected.append((start, length, " ".join(text.split())))
        segments.append({"start": start / 1000, "end": (start + length) / 1000, "text": text})
        start += length
    with av.open(io.BytesIO(write(segments).encode()), format=name) as file:
        read = [(each.pts, each.duration, restore(bytes(each).decode())) for each in file.demux() if each.size]
    assert read == expected
