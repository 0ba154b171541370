import json
import os
import random
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from tests.cli.conftest import Cli, Spawn

FILES = ("--input", "in.jsonl", "--output", "out.jsonl")
INPUT, OUTPUT, MANIFEST = Path("in.jsonl"), Path("out.jsonl"), Path("out.jsonl.run.json")


@pytest.fixture
def run(cli: Cli, echo: Path) -> Cli:
    INPUT.write_text('"你好"\n{broken\n\n"fail"\n{"a": [1.0, NaN]}\n"object"\n"last"\n', encoding="utf-8")
    return partial(cli, "run", echo, *FILES)


def records() -> list[dict[str, Any]]:
    return [json.loads(line) for line in OUTPUT.read_bytes().splitlines()]


def replace(path: Path, old: str, new: str) -> None:
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def test_every_row_gets_a_line_in_order(run: Cli) -> None:
    status, out, err = run()
    written = records()
    assert "Invalid JSON" in written[1].pop("error")
    assert "cannot be written as JSON" in written[4].pop("error")
    assert written == [
        {"index": 0, "line": 1, "input": "你好", "result": {"echo": "你好"}},
        {"index": 1, "line": 2, "input": "{broken"},
        {"index": 2, "line": 4, "input": "fail", "error": "[red]No[/] good."},
        {"index": 3, "line": 5, "input": {"a": [1.0, None]}, "result": {"echo": {"a": [1.0, None]}}},
        {"index": 4, "line": 6, "input": "object"},
        {"index": 5, "line": 7, "input": "last", "result": {"echo": "last"}},
    ]
    assert (status, out) == (3, "")
    assert "3 succeeded, 3 failed.\nThe first failure is on line 2" in err


def test_chat_wraps_text_and_leaves_conversations(cli: Cli, words: Path) -> None:
    INPUT.write_text('"a"\n[{"role": "system", "content": "b"}]\n')
    assert cli("run", words, *FILES, "--chat").status == 0
    assert [record["result"]["text"] for record in records()] == ["<user:a>", "<system:b>"]


def test_an_output_cut_at_any_byte_resumes_to_the_same_file(run: Cli) -> None:
    run()
    whole = OUTPUT.read_bytes()
    chance = random.Random(0)
    near_line_ends = [at + step for at, byte in enumerate(whole) if byte == ord("\n") for step in (0, 1, 2)]
    for cut in [0, 1, *near_line_ends[:-2], *chance.sample(range(len(whole)), 40)]:
        OUTPUT.write_bytes(whole[:cut] + chance.choice([b"", bytes(9)]))
        assert run().status == 3
        assert OUTPUT.read_bytes() == whole, cut


def test_format_1_resumes_without_redoing_its_rows(cli: Cli, echo: Path) -> None:
    """Spelt out in full, so that a change to the format fails here."""
    INPUT.write_bytes(b'"a"\n"b"\n')
    OUTPUT.write_text('{"index":0,"line":1,"input":"a","result":"kept"}\n{"index":1,"li')
    source = {
        "sha256": "14bdec8c77f9feebc3b047fa42657bac4babc6d05439548a956ee1a9edf35eab",
        "column": None,
        "chat": False,
    }
    imports = [str(echo.with_name("cli_toys"))]
    config = {"task": "echo", "device": "auto", "pipeline": {"type": "echo"}, "imports": imports}
    MANIFEST.write_text(json.dumps({"format_version": 1, "input": source, "config": config}))
    assert cli("run", echo, *FILES).status == 0
    assert [record["result"] for record in records()] == ["kept", {"echo": "b"}]


def test_a_running_run_keeps_others_out_and_a_killed_one_resumes(cli: Cli, spawn: Spawn, echo: Path) -> None:
    texts = [f"row {number}" for number in range(600)]
    INPUT.write_text("\n".join(map(json.dumps, texts)))
    process = spawn("run", echo, *FILES, env=os.environ | {"TOY_HANGS_AT": "row 500"})
    while not OUTPUT.exists() or not OUTPUT.stat().st_size:
        assert process.poll() is None
        time.sleep(0.001)
    assert "Another run is writing" in cli("run", echo, *FILES).err
    process.kill()
    process.wait()

    status, _, err = cli("run", echo, *FILES)
    assert (status, "Resuming" in err) == (0, True)
    assert [(record["index"], record["result"]["echo"]) for record in records()] == list(enumerate(texts))


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda: replace(INPUT, "last", "lost"), [], "input.sha256 was"),
        (lambda: None, ["--chat"], "input.chat was false and is now true"),
        (lambda: None, ["--set", "seed=1"], "config.pipeline.seed was null and is now 1"),
        (MANIFEST.unlink, [], "no out.jsonl.run.json"),
        (lambda: MANIFEST.write_text("[]"), [], "no out.jsonl.run.json"),
        (lambda: replace(MANIFEST, '"format_version":1', '"format_version":2'), [], "newer modelyard"),
        (lambda: OUTPUT.write_text("my notes"), [], "Line 1 of"),
        (lambda: replace(OUTPUT, '"input":"你好"', '"input":"other"'), [], "Line 1 of"),
        (lambda: replace(OUTPUT, '"line":4', '"line":3'), [], "Line 3 of"),
        (lambda: None, ["--output", "./in.jsonl"], "both the input and the output"),
        (lambda: None, ["--output", "."], "regular file"),
        (lambda: None, ["--output", "in.jsonl/out.jsonl"], "Cannot write"),
    ],
)
def test_a_different_run_is_refused_and_changes_nothing(
    run: Cli, change: Callable[[], object], arguments: list[str], message: str
) -> None:
    run()
    OUTPUT.write_bytes(OUTPUT.read_bytes()[:-5])
    change()
    before = {path: path.read_bytes() for path in Path().glob("*.json*")}
    status, _, err = run(*arguments)
    assert status == 1
    assert message in err
    assert {path: path.read_bytes() for path in Path().glob("*.json*")} == before


def test_an_empty_input_is_an_error(run: Cli) -> None:
    INPUT.write_text("\n")
    assert run() == (1, "", "Error: in.jsonl holds no inputs.\n")


def test_the_batch_size_may_change_on_resuming(run: Cli) -> None:
    run()
    assert "Resuming: 6 of 6" in run("--set", "batch_size=1").err


def test_drafts_and_prefix_reuse_may_change_on_resuming(cli: Cli, tiny_llama: Path) -> None:
    INPUT.write_text('"Hi"\n')
    run = partial(cli, "run", "text-generation", "--model", tiny_llama, "--set", "max_new_tokens=2", *FILES)
    run("--set", f"draft_model={tiny_llama}")
    assert "Resuming: 1 of 1" in run("--set", "prefix_cache_mb=0").err


def test_deleting_the_output_starts_again(run: Cli) -> None:
    run()
    OUTPUT.unlink()
    run("--set", "seed=1")
    assert records()[0]["result"]["seed"] == 1


def test_memory_does_not_grow_with_the_file(run: Cli) -> None:
    run()
    OUTPUT.unlink()
    INPUT.write_text(f'"{"x" * 30_000}"\n' * 400 + f"{'x' * 30_000}\n" * 400)
    tracemalloc.start()
    try:
        run()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(records()) == 800
    assert peak < INPUT.stat().st_size / 6


def test_an_input_that_changes_during_the_run_is_reported(run: Cli, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("modelyard.cli.results.ResultsFile.settle", lambda *_: INPUT.write_text('"other"\n'))
    status, _, err = run()
    assert status == 1
    assert "in.jsonl changed during the run" in err


@pytest.mark.parametrize(
    ("content", "flags", "said", "inputs"),
    [
        ("Survey\nid,text\n1,a", [], "the column 'text' of the header on line 2.\n", ["a"]),
        ("a\nb", [], "the column 'a' of the header on line 1. If that line is not the header, pass --header", ["b"]),
        ("a\nb", ["--header", "0"], "the column '1' of the first row.\n", ["a", "b"]),
    ],
)
def test_a_run_says_which_line_and_column_it_took_and_resumes_with_them(cli, echo, content, flags, said, inputs):
    Path("in.csv").write_text(content)
    run = partial(cli, "run", echo, "-i", "in.csv", "-o", OUTPUT)
    assert f"in.csv: reading {said}" in run(*flags).err
    assert [record["input"] for record in records()] == inputs
    assert f"Resuming: {len(inputs)} of {len(inputs)}" in run().err
    assert run("--header", 1 if flags else 0).status == 1


def test_a_table_that_the_first_release_began_is_read_as_it_was(cli, echo):
    Path("in.csv").write_text("Survey\n\ntext\na\n")
    run = partial(cli, "run", echo, "-i", "in.csv", "-o", OUTPUT)
    run("--header", 1)
    assert json.loads(MANIFEST.read_text())["input"].keys() == {"sha256", "column", "chat"}
    OUTPUT.write_text(OUTPUT.read_text().splitlines(keepends=True)[0])
    assert run().status == 0
    assert [record["input"] for record in records()] == ["text", "a"]
