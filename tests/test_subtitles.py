import html
import io
import unicodedata
from itertools import pairwise

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.errors import ConfigError
from modelyard.subtitles import layout, to_cues, to_srt, to_vtt

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)

SEGMENTS = [
    {"start": 58.0, "end": 59.9996, "text": " Hello,\n\n world. "},
    {"start": 60.0, "end": 61.0, "text": " \n"},
    {"start": 359_998.25, "end": 360_000.0, "text": "<i>你好</i> & a --> b"},
]


def spoken(text, start=0.0, pace=0.3, **keys):
    """A segment with word times. A word of underscores is a pause of a tenth of a second for each."""
    words = []
    for word in text.split():
        end = start + (len(word) / 10 if set(word) == {"_"} else pace)
        words += [{"word": word, "start": start, "end": end}] * (set(word) != {"_"})
        start = end
    text = " ".join(word["word"] for word in words)
    return {"start": words[0]["start"], "end": words[-1]["end"], "text": text, "words": words, **keys}


def texts(*segments, **limits):
    return [cue.text for cue in to_cues(segments, **limits)]


def lines(text, columns):
    return texts({"start": 0, "end": 5, "text": text}, max_line_width=columns, max_lines=1)


def test_srt():
    assert to_srt(SEGMENTS) == (
        "1\n00:00:58,000 --> 00:01:00,000\nHello, world.\n\n"
        "2\n99:59:58,250 --> 100:00:00,000\n\uff1ci>你好\uff1c/i> & a → b\n\n"
    )


def test_vtt():
    assert to_vtt(SEGMENTS) == (
        "WEBVTT\n\n00:00:58.000 --> 00:01:00.000\nHello, world.\n\n"
        "99:59:58.250 --> 100:00:00.000\n&lt;i&gt;你好&lt;/i&gt; &amp; a --&gt; b\n\n"
    )


def test_silence_is_a_file_with_no_cues():
    assert (to_srt([]), to_vtt([])) == ("", "WEBVTT\n\n")


def test_cues_end_at_sentences_and_lines_at_clauses():
    first = "When the rain had stopped at last, we all went down to the harbour."
    second = "The boats were still out, and nobody knew when they would return."
    cues = to_cues([spoken(f"{first} {second}")])
    assert [cue.text for cue in cues] == [first.replace(", ", ",\n"), second.replace(", ", ",\n")]
    assert [(cue.start, cue.end) for cue in cues] == [(0, 4.2), (4.2, 7.8)]


def test_without_punctuation_a_cue_ends_at_a_pause():
    before, after = "these seven words come before the pause", "while this much longer stretch of speech follows later"
    first, second = to_cues([spoken(f"{before} _______ {after}")])
    assert (first, second.start) == ((0, 2.1, before), 2.8)


def test_no_cue_stays_through_a_long_pause():
    assert to_cues([spoken("Well " + "_" * 30 + " yes")]) == [(0, 1, "Well"), (3.3, 4.3, "yes")]


def test_slow_speech_is_cut_by_time():
    assert texts(spoken("one two three four", pace=3)) == ["one two", "three four"]
    assert texts(spoken("one two three four", pace=3), max_cue_seconds=12) == ["one two three four"]


def test_a_cue_spans_segments_of_one_language():
    first = spoken("It was", language="en")
    assert texts(first, spoken("warm.", 0.6, language="en")) == ["It was warm."]
    assert texts(first, spoken("warm.", 0.6, language="de")) == ["It was", "warm."]


def test_edited_text_wins_over_the_words_that_it_had():
    assert to_cues([spoken("Hello Jon", pace=1) | {"text": "Hello, John!"}]) == [(0, 2, "Hello, John!")]


def test_without_word_times_a_segments_time_is_shared_out():
    cues = to_cues([{"start": 10, "end": 22, "text": "One two six. Ten men ran."}])
    assert cues == [(10, 16, "One two six."), (16, 22, "Ten men ran.")]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("We met with Dr. Jones today", 16, ["We met with", "Dr. Jones today"]),
        ("Tu viens demain ?", 15, ["Tu viens", "demain ?"]),
        ("今天天气很好。我们去公园散步。", 16, ["今天天气很好。", "我们去公园散步。"]),
        ("私は新しいコンピューターを買いました", 20, ["私は新しい", "コンピューターを", "買いました"]),
        ("项目于2011年完工", 10, ["项目于", "2011年完工"]),
        ("오늘은 날씨가 좋습니다", 14, ["오늘은 날씨가", "좋습니다"]),
        ("Donaudampfschiff", 8, ["Donaudam", "pfschiff"]),
    ],
)
def test_text_breaks_where_its_script_allows(text, columns, expected):
    assert lines(text, columns) == expected


@pytest.mark.parametrize("columns", range(8, 20))
def test_marks_and_brackets_stay_with_their_characters(columns):
    text = "彼は「ちょっと待って」と言った。แล้วเขาก็ไปที่โรงเรียน👩\u200d🚀👍🏽👩\u200d🚀👍🏽"
    found = lines(text, columns)
    assert "".join(found) == text
    assert not {line[0] for line in found} & set("」。ょっ\u0e49\u0e47\u0e35\u0e48า\u200d🚀🏽")
    assert not {line[-1] for line in found} & set("「แเไโ\u200d")


@pytest.mark.parametrize(
    "limits",
    [{"max_line_width": 1}, {"max_line_width": 4.5}, {"max_lines": 0}, {"max_lines": "2"}]
    + [{"max_cue_seconds": seconds} for seconds in (0, 1e9, float("nan"))],
)
def test_a_wrong_limit_is_refused_by_name(limits):
    with pytest.raises(ConfigError, match=f"{next(iter(limits))} must be a"):
        to_srt(SEGMENTS, **limits)


@pytest.mark.parametrize("unit", ["word ", "字", "x", "\u200b", "👩\u200d\u0301"])
def test_work_grows_with_the_text(unit, monkeypatch):
    def steps(count):
        taken, costs = [], layout._cue_costs
        with monkeypatch.context() as patch:
            patch.setattr(layout, "_cue_costs", lambda *given: (taken.append(1) or cost for cost in costs(*given)))
            to_cues([{"start": 0, "end": 1, "text": "x" * 50 + unit * count}])
        return len(taken)

    assert steps(1200) < 6 * steps(300)


WORDS = [
    "a",
    "the",
    "word",
    "Mr.",
    "end.",
    "so,",
    "?",
    "«",
    "x" * 50,
    "e\u0301",
    "你好",
    "。",
    "「あっ」",
    "ไม่",
    "👩\u200d🚀",
]
MARKUP = [
    "1",
    "\n",
    "\r\n",
    "\u2028",
    "\0",
    "<b>",
    "&amp;",
    "{\\an8}",
    "\\N",
    "-->",
    "NOTE",
    "00:00:01,000 --> 00:00:02,000",
]
LIMITS = st.fixed_dictionaries(
    {"max_line_width": st.integers(2, 60), "max_lines": st.integers(1, 3), "max_cue_seconds": st.floats(1, 10)}
)


@st.composite
def transcripts(draw, words):
    """Words may take no time or too much, and a segment may lack their times or overlap the one before."""
    segments, time, seconds = [], 0, st.sampled_from([0, 0.02, 0.3, 0.3, 0.9, 2, 11])
    for said in draw(st.lists(st.lists(words, min_size=1, max_size=25), min_size=1, max_size=4)):
        start = time = max(time - draw(seconds), segments[-1]["start"] if segments else 0)
        timed = []
        for word in said:
            time += draw(seconds) * draw(st.booleans())
            timed.append({"word": word, "start": time, "end": (time := time + draw(seconds))})
        segment = {"start": start, "end": time, "text": draw(st.sampled_from(["", " "])).join(said)}
        segments.append(segment | {"words": timed} if draw(st.booleans()) else segment)
    return segments


def columns_of(line):
    drawn = (each for each in line if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in drawn)


def visible(text):
    return "".join(each for each in text if not each.isspace() and unicodedata.category(each) != "Cc")


@seeded
@given(transcripts(st.sampled_from(WORDS) | st.text(max_size=4)), st.just({}) | LIMITS)
def test_cues_keep_their_limits_and_every_character(segments, limits):
    cues = to_cues(segments, **limits)
    assert visible("".join(cue.text for cue in cues)) == visible("".join(each["text"] for each in segments))
    assert all(cue.end <= following.start for cue, following in pairwise(cues))
    for cue in cues:
        rows = cue.text.split("\n")
        assert len(rows) <= limits.get("max_lines", 2)
        assert all(row and row == row.strip() and columns_of(row) <= limits.get("max_line_width", 42) for row in rows)
        assert 0 < round(1000 * (cue.end - cue.start)) <= 1000 * limits.get("max_cue_seconds", 7)


@seeded
@given(st.lists(st.sampled_from(["a", "word", "end.", "so,", "lengthier", "____", "_" * 20]), max_size=60), LIMITS)
def test_every_word_is_whole_and_on_screen_while_it_is_spoken(said, limits):
    segment = spoken(" ".join(["First", *said]), 5)
    cues = to_cues([segment], **limits | {"max_line_width": max(limits["max_line_width"], 9)})
    shown = [(cue, word) for cue in cues for word in cue.text.split()]
    for (cue, text), word in zip(shown, segment["words"], strict=True):
        assert text == word["word"]
        assert cue.start - 0.001 <= word["start"] < word["end"] <= cue.end + 0.001


@pytest.mark.parametrize(("write", "name"), [(to_srt, "srt"), (to_vtt, "webvtt")])
@settings(seeded, max_examples=40)
@given(transcripts(st.sampled_from(["a", "é", " ", *MARKUP])).filter(to_cues))
def test_ffmpeg_shows_every_cue_as_text(write, name, segments):
    content = write(segments)
    with av.open(io.BytesIO(content.encode()), format=name) as file:
        read = [bytes(each).decode() for each in file.demux() if each.size]
    assert len(read) == content.count("\n\n") - content.startswith("WEBVTT")
    assert not set("".join(read)) & set("<{}\\" if name == "srt" else "<>")
    restored = [unicodedata.normalize("NFKC", each) if name == "srt" else html.unescape(each) for each in read]
    assert visible("".join(restored)).replace("→", "-->") == visible("".join(each["text"] for each in segments))
