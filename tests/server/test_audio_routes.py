"""The audio routes through OpenAI's client, with whisper-tiny."""

import base64
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from modelyard.subtitles import to_srt, to_vtt
from tests.server.harness import Hold, events, eventually, named, refusal, serving
from tests.speech.sounds import RATE, decoded, silence, speech, video

pytestmark = pytest.mark.real

SPEECH = Path(__file__).parents[2] / "examples" / "speech.flac"


@pytest.fixture(scope="module")
def whisper():
    with named("whisper", "auto-speech-recognition", "openai/whisper-tiny", temperature=0) as pipe:  # no retries
        yield pipe


@pytest.fixture(scope="module")
def server(whisper):
    with serving(whisper) as running:
        yield running


@pytest.fixture(scope="module")
def expected(whisper):
    result = whisper(SPEECH, timestamps=True)
    assert len(result["text"].split()) > 3
    return result


def upload(server, content, route="transcriptions", name="a.flac", **fields):
    return server.http.post(f"/v1/audio/{route}", data={"model": "whisper", **fields}, files={"file": (name, content)})


def test_each_format_holds_the_direct_calls_result(server, whisper, expected):
    def transcribe(**parameters):
        return server.openai.audio.transcriptions.create(model="whisper", file=SPEECH, **parameters)

    plain = transcribe()
    assert (plain.text, plain.usage.seconds) == (expected["text"], expected["duration"])
    assert transcribe(response_format="text") == expected["text"] + "\n"
    timed, limits = whisper(SPEECH, timestamps="word")["segments"], {"max_line_width": 20, "max_cue_seconds": 1.5}
    assert transcribe(response_format="srt") == to_srt(timed)
    assert transcribe(response_format="vtt", extra_body=limits) == to_vtt(timed, **limits) != to_vtt(timed)
    verbose = transcribe(response_format="verbose_json")
    assert (verbose.language, verbose.duration, verbose.words) == ("english", expected["duration"], None)
    assert [(each.start, each.end, each.tokens) for each in verbose.segments] == [
        (each["start"], each["end"], each["token_ids"]) for each in expected["segments"]
    ]


def test_language_prompt_and_word_times_are_passed_on(server, whisper):
    direct = whisper(SPEECH, language="en", initial_prompt="all in lower case", timestamps="word")
    answer = server.openai.audio.transcriptions.create(
        model="whisper",
        file=SPEECH,
        language="en",
        prompt="all in lower case",
        response_format="verbose_json",
        timestamp_granularities=["word", "segment"],
    )
    words = [(word["word"].strip(), word["start"]) for each in direct["segments"] for word in each["words"]]
    assert [(word.word, word.start) for word in answer.words] == words
    assert answer.segments[0].avg_logprob == pytest.approx(direct["segments"][0]["avg_logprob"], abs=1e-4)


def test_a_track_a_range_and_multilingual_are_passed_on(server, test_data):
    german = decoded(test_data / "speech" / "fleurs" / "fleurs-de-001.ogg")
    tracks = [({}, {0: silence(1)}), ({"language": "mul"}, {2: np.concatenate([speech(), speech(), german])})]
    start = 2 + len(speech()) / RATE
    answer = server.openai.audio.transcriptions.create(
        model="whisper",
        file=video("video.mkv", tracks, 28),
        response_format="verbose_json",
        extra_body={"multilingual": True, "track": "mul", "start": start, "end": "0:30"},
    )
    first, *_, last = answer.segments
    assert (first.language, last.language, answer.text.count("welcome"), "Wasser" in answer.text) == (
        "en",
        "de",
        1,
        True,
    )
    assert (first.start, answer.usage.seconds) == pytest.approx((start, answer.duration - start), abs=0.5)


def test_a_transcription_streams(server, expected):
    *deltas, done = server.openai.audio.transcriptions.create(model="whisper", file=SPEECH, stream=True)
    assert "".join(event.delta for event in deltas) == done.text == expected["text"]


def test_streams_that_wait_for_the_engine_hold_no_thread(whisper, expected):
    with serving(whisper, call_threads=1) as running, ThreadPoolExecutor() as pool:
        with Hold(whisper.model.engine._decoder, "step") as hold:
            answers = [pool.submit(upload, running, SPEECH.read_bytes(), stream="true") for _ in range(2)]
            eventually(lambda: hold.seen and running.metric("queue_seconds_count", stage="thread") == 2)
        assert [events(answer.result())[-1]["text"] for answer in answers] == [expected["text"]] * 2


def test_german_is_translated(server, whisper, test_data):
    clip = test_data / "speech" / "fleurs" / "fleurs-de-001.ogg"
    answer = server.openai.audio.translations.create(model="whisper", file=clip, response_format="verbose_json")
    assert (answer.text, answer.language) == (whisper(clip, translate=True)["text"], "english")
    assert "the" in answer.text.lower().split()


def test_an_m4a_with_its_index_at_the_end_can_be_uploaded(server, whisper, test_data):
    clip = test_data / "speech" / "formats" / "1272-141231-0002.m4a"
    assert server.openai.audio.transcriptions.create(model="whisper", file=clip).text == whisper(clip)["text"]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("transcriptions", {"language": "klingon"}, "language"),
        ("transcriptions", {"temperature": "2"}, "temperature"),
        ("transcriptions", {"response_format": "diarized_json"}, "response_format"),
        ("transcriptions", {"include[]": "logprobs"}, "include[]"),
        ("transcriptions", {"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ("transcriptions", {"stream": "true", "response_format": "srt"}, "stream"),
        ("translations", {"language": "de"}, "language"),
        ("transcriptions", {"max_lines": "1"}, "max_lines"),
        ("transcriptions", {"max_line_width": "1", "response_format": "srt"}, "max_line_width"),
        ("translations", {"max_cue_seconds": "nan", "response_format": "vtt"}, "max_cue_seconds"),
        ("transcriptions", {"start": "1:75"}, "start"),
        ("transcriptions", {"start": "3", "end": "2"}, "end"),
        ("transcriptions", {"track": "1"}, "file"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, fields, param):
    assert refusal(upload(server, SPEECH.read_bytes(), route, **fields))["param"] == param


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("content", [b"", b"not audio"])
def test_what_is_not_audio_is_a_400(server, content, stream):
    assert refusal(upload(server, content, stream=stream))["param"] == "file"


def test_long_audio_is_refused(whisper):
    audio = {"base64": base64.b64encode(SPEECH.read_bytes()).decode()}
    with serving(whisper, audio_seconds=1) as running:
        with pytest.raises(openai.BadRequestError, match="second"):
            running.openai.audio.transcriptions.create(model="whisper", file=SPEECH)
        for options in ({}, {"max_duration": None}, {"max_duration": 100}, {"max_duration": "100"}):
            assert "second" in refusal(running.post("pipelines/whisper", input=audio, options=options))["message"]


def test_the_pipeline_route_takes_audio_as_bytes_or_samples(server, expected):
    inputs = [{"base64": base64.b64encode(SPEECH.read_bytes()).decode()}, {"array": [0.0] * 800, "sampling_rate": 8000}]
    results = server.post("pipelines/automatic-speech-recognition", input=inputs).json()
    assert [result["text"] for result in results] == [expected["text"], ""]


def test_a_request_cannot_name_a_file(server):
    path = str(SPEECH)
    for inputs in (path, [path], {"path": path}, {"array": path, "sampling_rate": 16_000}):
        assert "Audio comes as" in refusal(server.post("pipelines/whisper", input=inputs))["message"]
    assert refusal(server.http.post("/v1/audio/transcriptions", data={"model": "whisper", "file": path}))
    assert refusal(upload(server, b"", name=path))["param"] == "file"
    assert refusal(upload(server, path.encode()))["param"] == "file"


def test_an_uploaded_playlist_is_not_followed(server, monkeypatch):
    monkeypatch.chdir(SPEECH.parent)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:9,\n{}\n#EXT-X-ENDLIST\n"
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"
        for playlist in (f"ffconcat version 1.0\nfile {SPEECH.name}\n", hls.format(SPEECH), hls.format(url)):
            assert refusal(upload(server, playlist.encode(), name="list.m3u8"))["param"] == "file"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
