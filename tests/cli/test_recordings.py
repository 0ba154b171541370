"""`modelyard run` on files and folders: with a stand-in that hears a text file's words, and with Whisper."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from modelyard.errors import InputError
from modelyard.pipelines import Pipeline
from tests.cli.conftest import Cli, Spawn

TASK = "auto-speech-recognition"
CLIP = Path(__file__).parents[2] / "examples" / "speech.flac"
SRT = "1\n00:00:00,000 --> 00:00:01,000\none\n\n2\n00:00:01,000 --> 00:00:02,000\ntwo\n\n"


class Reader(Pipeline):
    """A word a second. It fails at the word "noise", and at "touch" makes the file that the next word names."""

    def __init__(self) -> None:
        super().__init__()
        self.task = TASK

    def preprocess(self, inputs: Any) -> Any:
        return (inputs.read_bytes() if isinstance(inputs, Path) else inputs.read()).decode().split()

    def forward(self, inputs: Any) -> Any:
        *_, last = self.stream(inputs)
        return {key: last[key] for key in ("text", "language", "duration", "segments")}

    def stream(self, inputs: Any) -> Iterator[Any]:
        segments = [{"start": at, "end": at + 1, "text": f" {word}"} for at, word in enumerate(inputs)]
        for at, word in enumerate(inputs):
            if word == "noise":
                raise InputError("It is not audio.")
            if word == "touch":
                Path(inputs[at + 1]).write_text("mine")
            yield {"delta": f" {word}", "position": at + 1, "duration": len(inputs)}
        result = {"text": f" {' '.join(inputs)}", "language": "en", "duration": len(inputs), "segments": segments}
        yield {"delta": "", "position": len(inputs), **result}


@pytest.fixture
def run(cli: Cli, monkeypatch: pytest.MonkeyPatch) -> Cli:
    monkeypatch.setattr("modelyard.cli.run.open_pipeline", lambda *_: Reader())
    make({"in/a.wav": "one two", "in/deep/b.v2.MP3": "[red]three", "in/notes.pdf": "", "in/._a.wav": "noise"})
    return partial(cli, "run", TASK)


def make(files: dict[str, str]) -> None:
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def tree(folder: str) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def test_one_file_gives_its_text_with_progress_in_seconds(run: Cli) -> None:
    assert run("in/a.wav") == (0, "one two\n", "1 of 2 seconds\n")


def test_subtitles_go_to_stdout(run: Cli) -> None:
    assert run("in/a.wav", "--format", "srt").out == SRT
    assert run("in/a.wav", "-f", "vtt").out.startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.000\none\n")


def test_the_limits_of_a_cue_are_flags(run: Cli) -> None:
    make({"long.wav": "abcdef"})
    assert run("long.wav", "-f", "srt", "--max-line-width", "3").out == "1\n00:00:00,000 --> 00:00:01,000\nabc\ndef\n\n"
    assert run("long.wav", "-o", "a.vtt", "--max-line-width", "3", "--max-lines", "1").status == 0
    assert Path("a.vtt").read_text().splitlines()[3::3] == ["abc", "def"]


def test_a_folder_gives_a_line_for_each_recording_once(run: Cli) -> None:
    status, out, err = run("in", "./in/a.wav")
    assert (status, out) == (0, "in/a.wav: one two\nin/deep/b.v2.MP3: [red]three\n")
    assert err == "in: passing over 1 file(s) of other kinds (.pdf).\n1 of 2 files\n"


def test_bad_inputs_keep_their_places_and_json_is_the_same_alone(run: Cli) -> None:
    make({"bad.wav": "one noise", "empty/a.pdf": ""})
    status, out, err = run("bad.wav", "empty", "", "in/a.wav", "--json")
    bad, empty, unnamed, good = map(json.loads, out.splitlines())
    assert (status, bad) == (3, {"input": "bad.wav", "error": "It is not audio."})
    assert "Error in bad.wav: It is not audio.\n" in err
    assert "no file that ends in" in empty["error"]
    assert "name is empty" in unnamed["error"]
    assert good == json.loads(run("in/a.wav", "--format", "json").out)
    assert good.keys() == {"input", "text", "language", "duration", "segments"}


def test_a_file_that_fails_midway_ends_its_line_and_writes_nothing(run: Cli) -> None:
    make({"bad.wav": "one noise"})
    assert run("bad.wav")[:2] == (3, "one\n")
    assert run("bad.wav", "-o", "out").status == 3
    assert tree("out") == {}


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_stdin_is_one_recording(run: Cli, monkeypatch: pytest.MonkeyPatch, arguments: list[str]) -> None:
    with Path("in/a.wav").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert run(*arguments, "-o", "out", "-f", "srt").status == 0
    assert tree("out") == {"stdin.srt": SRT}


def test_the_output_mirrors_the_folder_and_tells_namesakes_apart(run: Cli) -> None:
    make({"in/c.wav": "wave", "in/C.flac": "flac", "in/bad.ogg": "noise"})
    status, out, err = run("in", "--output", "out")
    assert (status, out) == (3, "")
    assert err.endswith("out: 4 written, 1 failed.\n")
    assert tree("out") == {
        "a.txt": "one two\n",
        "c.wav.txt": "wave\n",
        "C.flac.txt": "flac\n",
        "deep/b.v2.txt": "[red]three\n",
    }


def test_a_files_suffix_sets_the_format(run: Cli) -> None:
    assert run("in/a.wav", "-o", "new/talk.SRT").status == 0
    assert tree("new") == {"talk.SRT": SRT}


def test_existing_files_are_kept_unless_overwrite_is_given(run: Cli) -> None:
    make({"out/a.srt": "edited by hand", "in/a.wav": "noise"})
    status, _, err = run("in", "-o", "out", "-f", "srt")
    assert (status, tree("out")["a.srt"], len(tree("out"))) == (0, "edited by hand", 2)
    assert "Kept 1 file(s) that existed, such as out/a.srt" in err
    assert run("in", "-o", "out", "-f", "srt").err.endswith("0 written, 0 failed.\n")
    assert run("in", "-o", "out", "-f", "srt", "--overwrite").status == 3
    assert tree("out")["a.srt"] == "edited by hand"
    make({"in/a.wav": "one two"})
    assert run("in", "-o", "out", "-f", "srt", "--overwrite").status == 0
    assert tree("out")["a.srt"] == SRT


def test_a_file_that_appears_during_the_run_is_kept(run: Cli) -> None:
    make({"in/a.wav": "touch a.txt"})
    assert "Kept 1" in run("in/a.wav", "-o", "a.txt").err
    assert Path("a.txt").read_text() == "mine"


def test_a_failed_write_leaves_the_earlier_file(run: Cli, monkeypatch: pytest.MonkeyPatch) -> None:
    def full(_: int) -> None:
        raise OSError(28, "No space left on device")

    make({"out/a.txt": "earlier"})
    monkeypatch.setattr(os, "fsync", full)
    status, _, err = run("in", "-o", "out", "--overwrite")
    assert (status, tree("out")) == (1, {"a.txt": "earlier"})
    assert "Cannot write out/a.txt: No space left" in err


def test_a_name_that_is_not_utf8_is_read_and_written(run: Cli) -> None:
    make({os.fsdecode(b"odd/\xff.wav"): "one"})
    assert run("odd", "-o", "out", "--json").status == 0
    assert json.loads(tree("out")[os.fsdecode(b"\xff.json")])["input"] == "odd/\N{REPLACEMENT CHARACTER}.wav"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("in -f srt", 2, "Add --output FOLDER"),
        ("in -o all.srt", 2, "name a folder"),
        ("in -o all.jsonl", 2, "--json"),
        ("in/a.wav -o a.srt -f vtt", 2, "should end in .vtt"),
        ("in/a.wav other/a.wav -o out", 2, "would be both the result of in/a.wav and the result of other/a.wav"),
        ("other/b.txt -o other --overwrite", 2, "would be both the input"),
        ("in --chat", 2, "no --chat"),
        ("in -o out --max-lines 1", 2, "--max-lines needs --format srt or vtt"),
        ("in -o out -f srt --max-cue-seconds 0", 2, "--max-cue-seconds must be a number from 1 to 60"),
        ("in -o in/notes.pdf", 1, "Cannot write in/notes.pdf"),
        ("--input in/a.wav -o a.jsonl", 1, "leave out --input"),
    ],
)
def test_a_mistake_changes_nothing(run: Cli, arguments: str, status: int, message: str) -> None:
    make({"other/a.wav": "", "other/b.txt": "one"})
    before = tree(".")
    outcome = run(*arguments.split())
    assert (outcome.status, outcome.out, tree(".")) == (status, "", before)
    assert message in outcome.err


@pytest.mark.parametrize(("flags", "message"), [("-f srt", "no timed segments"), ("-o a.jsonl", "needs --input")])
def test_a_task_for_text_refuses_what_is_for_recordings(cli: Cli, echo: Path, flags: str, message: str) -> None:
    outcome = cli("run", echo, "hi", *flags.split())
    assert outcome.status == 2
    assert message in outcome.err


def test_a_bar_on_the_terminal_leaves_redirected_results_alone(run: Cli, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = run("in")
    assert (status, out) == (0, "in/a.wav: one two\nin/deep/b.v2.MP3: [red]three\n")
    assert "2/2" in err


@pytest.mark.real
def test_whisper_gives_the_same_words_from_a_folder_and_from_a_pipe(cli: Cli, spawn: Spawn) -> None:
    whisper = ("run", TASK, "-m", "openai/whisper-tiny")
    make({"in/broken.wav": "This is no recording."})
    shutil.copy(CLIP, "in")
    status, _, err = cli(*whisper, "in", "missing.mp3", "-f", "srt", "-o", "out", "--max-cue-seconds", "2")
    assert status == 3
    assert "Error in in/broken.wav" in err
    assert "Error in missing.mp3" in err
    [subtitles] = tree("out").values()

    process = spawn(*whisper)
    out, _ = process.communicate(CLIP.read_bytes())
    cues = [cue.split("\n", 2) for cue in subtitles.strip().split("\n\n")]
    words = [word for _, _, text in cues for word in text.split()]
    assert len(cues) > 2
    assert (process.returncode, out.decode().split()) == (0, words)
    assert len(words) > 3
