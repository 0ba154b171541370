"""Inputs with two parts, from arguments and from files."""

import json
from pathlib import Path

import pytest

from modelyard import build_pipeline
from tests.headed_checkpoints import ANSWER, CLASSIFY, RANK, save_headed

FIELDS = {
    CLASSIFY: ("text", "text_pair"),
    ANSWER: ("question", "context"),
    RANK: ("source_sentence", "sentences_to_compare"),
}
TEXTS = ("A lazy dog", "The quick, brown fox")


@pytest.mark.parametrize("task", FIELDS)
@pytest.mark.parametrize("named", [True, False])
def test_both_parts_are_read_from_a_file(cli, task, named):
    save_headed(Path("model"), task)
    first, second = FIELDS[task]
    Path("in.csv").write_text(f'id,{second.title()},{first}\r\n1,"{TEXTS[1]}",{TEXTS[0]}\r\n2,,dog\r\n', "utf-8-sig")
    Path("in.jsonl").write_text(json.dumps({"id": 1, first: TEXTS[0], second: TEXTS[1]}))
    target, expected = [task, "--model", "model"] if named else ["model"], build_pipeline(task, "model")(TEXTS)
    for suffix, status in (("csv", 3), ("jsonl", 0)):
        assert cli("run", *target, "--input", f"in.{suffix}", "--output", f"{suffix}.jsonl").status == status
        lines = [json.loads(line) for line in Path(f"{suffix}.jsonl").read_text().splitlines()]
        assert lines[0]["result"] == expected
    assert "is empty" in Path("csv.jsonl").read_text()


@pytest.mark.parametrize("task", FIELDS)
def test_an_argument_in_json_has_both_parts(cli, task):
    save_headed(Path("model"), task)
    outcome = cli("run", "model", json.dumps(dict(zip(FIELDS[task], TEXTS, strict=True))))
    assert json.loads(outcome.out) == build_pipeline(task, "model")(TEXTS)
