"""`modelyard run --live`: with a stand-in whose chunks are given, and with Whisper on a real pipe."""

import json
import signal
import sys
from functools import partial

import pytest

from modelyard.errors import InputError
from modelyard.pipelines import Pipeline
from tests.speech.sounds import FORMS, encoded, speech

TASK = "auto-speech-recognition"
ONE, TWO = {"text": "One two."}, {"text": "Three four"}


def chunk(delta, pending, *segments, duration=None):
    rest = {"text": "", "position": 1, "language": "en", "duration": duration}
    return {"delta": delta, "pending": pending, "segments": list(segments), **rest}


class Scripted(Pipeline):
    def __init__(self):
        super().__init__()
        self.task = TASK
        self.chunks = [
            chunk("", "Won"),
            chunk("One", " too\x1b"),
            chunk(" two. Three", " for", ONE),
            chunk(" four", "", ONE, TWO, duration=1),
        ]

    def stream_generate(self, inputs, live):
        for each in self.chunks:
            if isinstance(each, BaseException):
                raise each
            yield each


@pytest.fixture
def pipe():
    return Scripted()


@pytest.fixture
def run(cli, pipe, monkeypatch):
    monkeypatch.setattr("modelyard.cli.run.open_pipeline", lambda *_: pipe)
    return partial(cli, "run", TASK, "--live")


def test_each_segment_is_a_line(run):
    assert run() == (0, "One two.\nThree four\n", "")


def test_json_has_a_line_for_each_chunk_and_each_segment_once(run):
    lines = list(map(json.loads, run("--json").out.splitlines()))
    assert [line["segments"] for line in lines] == [[], [], [ONE], [TWO]]
    assert lines[0] == {"delta": "", "pending": "Won", "position": 1, "language": "en", "segments": []}


def test_a_terminal_shows_the_pending_text_and_erases_it(run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "One\x1b7\x1b[?7l\x1b[2m too\x1b[0m\x1b[?7h\x1b8\x1b[K two.\n" in run().out


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (InputError("Unplugged."), 1)])
def test_pending_text_is_not_lost_when_the_stream_is_cut_off(run, pipe, error, status):
    pipe.chunks[-1] = error
    assert run()[:2] == (status, "One two.\nThree for\n")


@pytest.mark.parametrize("arguments", [("a.wav", "b.wav"), ("-f", "srt"), ("-o", "a.txt"), ("-i", "a.csv")], ids=str)
def test_what_cannot_be_live_is_refused(run, arguments):
    status, out, err = run(*arguments)
    assert (status, out, "--live" in err) == (2, "", True)


def test_a_task_without_audio_is_refused(cli, echo):
    status, _, err = cli("run", echo, "--live")
    assert (status, "takes no --live" in err) == (2, True)


@pytest.mark.real
def test_text_comes_while_the_pipe_is_open_and_ctrl_c_ends_it_cleanly(spawn):
    default = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = spawn("run", TASK, "--live", "-m", "openai/whisper-tiny", "-s", "threads=1", preexec_fn=default)
    process.stdin.write(encoded(speech(), FORMS["16-bit.wav"], live=True))
    process.stdin.flush()
    assert process.stdout.read(5) == b"Hello"
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), process.stderr.read()) == (130, b"")
