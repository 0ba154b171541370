import json
import os
import signal
from pathlib import Path

import pytest

from modelyard import build_pipeline
from tests.cli.conftest import Cli, Spawn


def test_deltas_are_printed_as_text_and_never_as_markup(cli: Cli, words: Path) -> None:
    assert cli("run", words, "[red]a[/] :smile:", "b") == (0, "<[red]a[/]><:smile:>\n<b>\n", "")


def test_json_prints_whole_results(cli: Cli, words: Path) -> None:
    assert json.loads(cli("run", words, "a", "--json", "--chat").out) == {"text": "<user:a>"}


def test_a_task_with_no_deltas_prints_strict_json(cli: Cli, echo: Path) -> None:
    assert cli("run", echo, "array", "bare").out == '{"echo":[[1.5,null]]}\n[0,1]\n'


def test_settings_are_json_or_else_text(cli: Cli, echo: Path) -> None:
    settings = ["a=no", "b=1.5", 'c=["x"]', "d=x=y", "e=", "f=NaN", 'g="42"', "device=cpu"]
    result = json.loads(cli("run", echo, "hi", *(f"--set={setting}" for setting in settings)).out)
    assert result == {"echo": "hi", "a": "no", "b": 1.5, "c": ["x"], "d": "x=y", "e": "", "f": "NaN", "g": "42"}


def test_a_failed_input_keeps_its_place(cli: Cli, echo: Path) -> None:
    status, out, err = cli("run", echo, "fail", "b", "--json")
    assert (status, err) == (3, "Error in input 1: [red]No[/] good.\n")
    assert list(map(json.loads, out.splitlines())) == [{"error": "[red]No[/] good."}, {"echo": "b"}]


@pytest.mark.filterwarnings("default::modelyard.errors.ModelyardWarning")
def test_a_warning_is_one_line(cli: Cli, echo: Path) -> None:
    assert cli("run", echo, "warn").err == "Warning: Take [b]care.\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("text-generaton hi", 1, "Did you mean 'text-generation'"),
        ("missing.yaml hi", 1, "missing.yaml"),
        ("./missing hi", 1, "no folder"),
        (". hi --model other", 2, "names a model already"),
        ("task hi --set novalue", 2, "should look like"),
        ("task hi --set model=x", 2, "--model"),
        ("task --input a.txt", 2, "needs --output"),
        ("task --column a", 2, "need --input"),
        ("task --ray", 2, "need --input"),
        ("task --input a.txt --output a.jsonl --actors 2", 2, "need --ray"),
        ("task --input a.txt --output a.jsonl --format srt", 2, "writes JSONL"),
        ("task --input a.txt --output a.jsonl --overwrite", 2, "never replaces"),
        ("task hi --overwrite", 2, "needs --output"),
        ("task hi --json --format srt", 2, "not both"),
        ("task hi --input a.txt --output a.jsonl", 2, "not both"),
        ("task --input a.txt --output a.jsonl", 1, "no file a.txt"),
    ],
)
def test_a_mistake_is_a_message(cli: Cli, arguments: str, status: int, message: str) -> None:
    outcome = cli("run", *arguments.split())
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_stdin_is_answered_line_by_line_until_the_reader_leaves(spawn: Spawn, words: Path) -> None:
    process = spawn("run", words, bufsize=0)
    process.stdin.write("\ufeffé b\r\n\r\n".encode())
    assert process.stdout.readline().decode() == "<é><b>\n"
    process.stdout.close()
    process.stdin.write(b"c\n")
    assert process.stderr.read() == b""
    assert process.wait() == 1


def test_text_streams_and_ctrl_c_ends_quietly(spawn: Spawn, words: Path) -> None:
    process = spawn("run", words, "a b", env=os.environ | {"TOY_HANGS_AT": "b"})
    assert process.stdout.read(3) == b"<a>"
    process.send_signal(signal.SIGINT)
    assert process.stderr.read() == b""
    assert process.wait() == 130


def test_a_terminal_keeps_the_conversation(spawn: Spawn, words: Path) -> None:
    keyboard, terminal = os.openpty()
    process = spawn("run", words, "--chat", stdin=terminal)
    os.write(keyboard, b"a\nb\n\x04")
    out, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert out.decode().splitlines() == ["<user:a>", "<user:a><assistant:<user:a>><user:b>"]
    assert (err.count(b">>> "), process.returncode) == (3, 0)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_stdout_is_one_message(spawn: Spawn, words: Path) -> None:
    with Path("/dev/full").open("wb") as full:
        process = spawn("run", words, "a", "b", stdout=full)
    assert process.stderr.read() == b"Error: Cannot write to stdout: No space left on device.\n"
    assert process.wait() == 1


def test_a_schema_turns_a_file_of_texts_into_records(cli, tiny_llama):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    Path("schema.json").write_text(json.dumps(schema), "utf-8-sig")
    Path("in.txt").write_text("one\ntwo\n")
    command = ["run", "text-generation", "-m", tiny_llama, "--schema", "schema.json", "-i", "in.txt", "-o", "out.jsonl"]
    assert cli(*command, "--system", "1").status == 0
    results = [json.loads(line)["result"] for line in Path("out.jsonl").read_text().splitlines()]
    messages = [{"role": "system", "content": "1"}, {"role": "user", "content": "two"}]
    assert results[1] == build_pipeline(model=tiny_llama)(messages, schema=schema)
    assert [list(result["parsed"]) for result in results] == [["ok"], ["ok"]]
    assert "system" in cli(*command, "--system", "Another").err
