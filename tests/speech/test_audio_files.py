import http.server
import io
import re
import threading

import numpy as np
import pytest

from modelyard.errors import InputError, ModelyardWarning
from modelyard.preprocessors.audio.preprocessor import open_audio
from tests.speech.sounds import EXAMPLE, FORMS, RATE, Pipe, decoded, encoded, noise, speech, speech_as

STATE_NO_LENGTH = ["a.aac", "a.ac3", "video.mpg", "video.ts"]


def assert_is_the_speech(samples):
    """Codecs add a delay and some padding, and lose a little."""
    original, size = speech(), 2**18
    assert abs(len(samples) - len(original)) < 0.25 * RATE
    overlap = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(original, size).conj()).max()
    assert overlap / np.linalg.norm(samples) / np.linalg.norm(original) > 0.9
    assert 0.65 < samples.std() / original.std() < 1.1


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_sound_as_a_path_bytes_and_a_pipe(name, tmp_path):
    (path := tmp_path / "misnamed.txt").write_bytes(content := speech_as(name))
    assert_is_the_speech(samples := decoded(path))
    np.testing.assert_array_equal(decoded(content), samples)
    assert_is_the_speech(decoded(Pipe(content)))


def test_an_index_at_the_end_is_found_from_a_pipe():
    content = encoded(noise(40, 0.1), FORMS["a.m4a"])
    assert content.index(b"moov") > content.index(b"mdat") + 100_000
    np.testing.assert_array_equal(decoded(Pipe(content)), decoded(content))


@pytest.mark.parametrize("name", ["16-bit.wav", "a.au", "a.flac", "a.mp3", "a.opus", "a.webm", "a.wma"])
def test_a_live_writer_that_states_no_length_gives_no_warning(name):
    content = encoded(speech(), FORMS[name], live=True)
    assert_is_the_speech(decoded(content))
    assert_is_the_speech(decoded(Pipe(content)))


def test_tags_around_an_mp3_are_passed_over():
    picture = b"ID3\x03\0\0\0\x04\0\0" + bytes(2**16)
    content = picture + speech_as("a.mp3") + b"TAG" + b"A title".ljust(125)
    assert_is_the_speech(decoded(content))
    assert_is_the_speech(decoded(Pipe(content)))


def test_channels_in_opposite_phase_do_not_cancel():
    assert_is_the_speech(decoded(encoded(np.stack([speech(), -speech()], axis=1), FORMS["24-bit.wav"])))


def test_a_stream_may_change_its_rate_and_channels():
    first, second = np.split(speech(), [3 * RATE])
    form = FORMS["a.aac"]
    content = encoded(first, form) + encoded(second, form._replace(rate=44_100, layout="stereo"))
    assert len(decoded(content)) / RATE == pytest.approx(len(speech()) / RATE, abs=0.25)


def test_a_file_is_read_from_where_it_stands_and_left_open():
    file = io.BytesIO(b"a header" + speech_as("a.m4a"))
    file.seek(8)
    assert_is_the_speech(decoded(file))
    assert not file.closed


@pytest.mark.parametrize("name", ["take 1: café.flac", "~draft.flac", "pipe:0", "100%d.flac"])
def test_a_name_is_only_a_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(EXAMPLE.read_bytes())
    np.testing.assert_array_equal(decoded(name), speech())


def test_a_file_with_no_samples_is_empty_and_not_damaged():
    header = speech_as("16-bit.wav").partition(b"data")[0]
    assert len(decoded(b"RIFF" + len(header).to_bytes(4, "little") + header[8:] + b"data\0\0\0\0")) == 0


@pytest.mark.parametrize("piped", [False, True], ids=["path", "pipe"])
@pytest.mark.parametrize("name", [name for name in FORMS if name not in STATE_NO_LENGTH])
def test_a_file_that_is_cut_short_is_named(name, piped, tmp_path):
    (path := tmp_path / name).write_bytes(content := speech_as(name)[: len(speech_as(name)) * 2 // 3 // 12 * 12])
    pipe = Pipe(content)
    pipe.name = name
    if name in ("a.m4a", "video.mp4"):  # the index is gone
        with pytest.raises(InputError, match=f"{name} .* cut short"):
            decoded(pipe if piped else path)
    else:
        with pytest.warns(ModelyardWarning, match=f"{name} .* cut short"):
            assert 2 < len(decoded(pipe if piped else path)) / RATE < 6.5


@pytest.mark.parametrize(
    "content",
    [b"", b"Dear all,\r\n" * 500, b"%PDF-1.7\n" + np.random.default_rng(0).bytes(20_000), bytes(20_000), b"RIFF"],
    ids=["empty", "text", "document", "zeros", "header"],
)
def test_a_file_that_is_not_audio_is_named(content, tmp_path):
    (path := tmp_path / "talk.mp3").write_bytes(content)
    with pytest.raises(InputError, match=r"talk\.mp3 is not audio"):
        open_audio(path)


def test_a_video_without_sound_is_named(tmp_path):
    import av

    with av.open(path := tmp_path / "mute.mkv", "w") as container:
        video = container.add_stream("mpeg4", 25, width=16, height=16)
        picture = av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), "yuv420p")
        container.mux([*video.encode(picture), *video.encode()])
    with pytest.raises(InputError, match=r"mute\.mkv has no audio track"):
        open_audio(path)


def test_what_cannot_be_opened_is_named(tmp_path):
    closed = EXAMPLE.open("rb")
    closed.close()
    with EXAMPLE.open() as text:
        for source, message in [
            (tmp_path / "gone.wav", "gone.wav cannot be read: No such file"),
            (tmp_path, f"{tmp_path} cannot be read"),
            (text, "speech.flac cannot be read: it is open as text"),
            (closed, "speech.flac cannot be read"),
        ]:
            with pytest.raises(InputError, match=re.escape(message)):
                open_audio(source)


@pytest.fixture
def server():
    """Serves the speech on loopback, and lists what was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(speech_as("a.mp3"))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{running.server_port}/a.mp3", asked
        running.shutdown()


def test_a_url_is_refused(server):
    url, asked = server
    with pytest.raises(InputError, match=r"a\.mp3 is a URL"):
        open_audio(url)
    assert asked == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:8\n#EXTINF:8,\n{}\n#EXT-X-ENDLIST\n"),
        ("list.ffconcat", "ffconcat version 1.0\nfile '{}'\n"),
    ],
)
def test_a_playlist_is_not_followed(name, text, server, tmp_path, monkeypatch):
    url, asked = server
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(speech_as("a.mp3"))
    for target in (url, "a.mp3"):
        (tmp_path / name).write_text(text.format(target))
        with pytest.raises(InputError, match=f"{name} is not audio"):
            decoded(name)
    assert asked == []
