from pathlib import Path

import pytest

from modelyard.cli import lines
from modelyard.cli.columns import Wanted
from modelyard.cli.lines import Row
from modelyard.cli.rows import InputFile
from modelyard.errors import InputError

TEXTS = ['Hi, "you"; 你好', "Bye\u2028now"]
CLEAN = {
    "a.txt": 'Hi, "you"; 你好\nBye\u2028now\n',
    "a.jsonl": '"Hi, \\"you\\"; 你好"\n{"id": 2, "prompt": "Bye\u2028now"}\n',
    "a.csv": 'id,Text\n1,"Hi, ""you""; 你好"\n2,Bye\u2028now\n',
    "semicolons.CSV": 'id; text\n1;"Hi, ""you""; 你好"\n;\n2;Bye\u2028now\n',
    "one-column.csv": 'question\n"Hi, ""you""; 你好"\nBye\u2028now\n',
    "one-column.tsv": 'question\nHi, "you"; 你好\nBye\u2028now\n',
    "a.tsv": 'id\tinput\n1\tHi, "you"; 你好\n2\tBye\u2028now\n',
}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def read(name: str, content: str | bytes, column: str | None = None, header: int | None = None) -> list[Row]:
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    found = InputFile(Path(name), Wanted(column)).find_header()
    return list(InputFile(Path(name), Wanted(column), found if header is None else header))


@pytest.mark.parametrize("name", CLEAN)
def test_untidy_files_read_like_clean_ones(name: str) -> None:
    clean = CLEAN[name]
    for content in (clean, clean[:-1], "\ufeff" + clean.replace("\n", "\r\n"), "\n" + clean.replace("\n", "\n \n")):
        assert [(row.value, row.error) for row in read(name, content)] == [(text, None) for text in TEXTS]


def test_a_row_knows_the_line_it_starts_on() -> None:
    assert read("a.csv", 'text\r\n\r\n"a\r\n\r\nb"\r\nc\r\n') == [Row(3, "a\n\nb"), Row(6, "c")]


@pytest.mark.parametrize(
    ("line", "column", "value"),
    [
        ('[{"role": "user"}]', None, [{"role": "user"}]),
        ('{"messages": [{"role": "user"}], "score": NaN}', None, [{"role": "user"}]),
        ('{"source_sentence": ["a"]}', None, {"source_sentence": ["a"]}),
        ('{"text": "a", "question": "b"}', "question", "b"),
    ],
)
def test_which_part_of_a_json_line_is_the_input(line: str, column: str | None, value: object) -> None:
    assert read("a.jsonl", line, column) == [Row(1, value)]


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", b"x" * 2500, "longer than 1,000"),
        ("a.jsonl", b'{"text": ', "Invalid JSON"),
        ("a.jsonl", b"[", "one whole value on each line"),
        ("a.jsonl", b'"\\ud800"', "Invalid JSON"),
        ("a.jsonl", b"[" * 300 + b"]" * 300, "recursion limit"),
        ("a.jsonl", b'{"text": null}', "null"),
        ("a.jsonl", b'{"text": "a", "prompt": "b"}', "--column"),
        ("a.csv", b"1,caf\xe9", "not UTF-8"),
        ("a.csv", b"x" * 2500, "longer than 1,000"),
        ("a.csv", b'1,"never closed', "quot"),
        ("a.csv", b"1,one, two", "3 cells"),
        ("a.csv", b"1,", "'text' is empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_costs_only_itself(name: str, bad: bytes, message: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(lines, "MAX_LINE", 1000)
    head, good = {"a.txt": (b"", b"ok"), "a.jsonl": (b"", b'"ok"'), "a.csv": (b"id,text", b"1,ok")}[name]
    first, second, *rest = read(name, b"\n".join([head, good, bad, good, good]))
    assert [first, *rest] == [Row(2, "ok"), Row(4, "ok"), Row(5, "ok")]
    assert second.line == 3
    assert message in second.error


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", "id,question\n1,a", None, "--column.*'id', 'question'"),
        ("a.csv", "id,question\n1,a", "qestion", "Did you mean 'question'"),
        ("a.csv", "text,text\na,b", "text", "Rename one"),
        ("a.csv", "My title,\nid,ask\n1,a", None, "header on line 1 has 'My title'.*--header LINE"),
        ("a.csv", "id,ask\n1,text", None, "header on line 1 has 'id', 'ask'"),
        ("a.csv", "sep=;\n", None, "no inputs"),
        ("a.csv", "text\na".encode("utf-16"), None, "not UTF-8"),
        ("a.txt", "a", "text", "no columns"),
        ("a.json", '["a"]', None, r"\.jsonl"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name: str, content: str, column: str | None, message: str) -> None:
    with pytest.raises(InputError, match=message):
        read(name, content, column)


def test_an_open_quote_leaves_the_rows_after_it_as_they_are() -> None:
    found = read("a.csv", 'id,text\n1,"open\n2,plain\n\n3,"two\nlines"\n4,last\n')
    assert (found[0].line, found[0].value) == (2, '1,"open')  # a stored run is resumed only if these stay the same
    assert "Broken quoting" in found[0].error
    assert found[1:] == [Row(3, "plain"), Row(5, "two\nlines"), Row(7, "last")]


@pytest.mark.timeout(20)
def test_a_broken_quote_in_every_row_takes_linear_time() -> None:
    found = read("a.csv", "id,text\n" + 'x",y,"z\n' * 50_000)
    assert [row.line for row in found if "Broken quoting" in row.error] == list(range(2, 50_002))


@pytest.mark.parametrize(
    ("content", "column", "header"),
    [
        ("sep=;\nid;text\n1;a, b\n2;c", None, None),
        ('\ufeff"SEP=|"\r\nid,no|text\r\n1|a, b\r\n2|c', None, None),
        ('Spring survey,,\n,,\nid,text,score\n1,"a, b",2\n2,c,3', None, None),
        ('# Source: "us\n# Date: May, 2020\nid;ask;score\n1;a, b;2\n2;c;3', "ask", None),
        ('Details,,Values\nid,text,score\n1,"a, b",2\n2,c,3', None, None),
        ("sep=;\nSurvey\nid;text\n1;a, b\n2;c", None, None),
        ('Spring survey\n\ntext\n"a, b"\nc', None, None),
        ('# Exported: May, 2020\n# Source: us\ntext\n"a, b"\nc', None, None),
        ("text\na, b\nc", None, None),  # as saved where the delimiter is a semicolon
        ('Spring survey\n\nquestion\n"a, b"\nc', None, 3),
        ('"a, b"\nc', None, 0),
        ("1;a, b;\n2;c;", "2", 0),
    ],
)
def test_a_table_gives_the_rows_that_a_spreadsheet_shows(content: str, column: str | None, header: int | None) -> None:
    assert [(row.value, row.error) for row in read("a.csv", content, column, header)] == [("a, b", None), ("c", None)]


def test_a_value_that_spells_a_default_name_is_no_header() -> None:
    assert [row.value for row in read("a.csv", "word\napple\ntext\npear")] == ["apple", "text", "pear"]


@pytest.mark.parametrize(("name", "message"), [("a.csv", "no row from line 9"), ("a.txt", "Leave out --header")])
def test_a_header_that_cannot_be_is_refused(name: str, message: str) -> None:
    with pytest.raises(InputError, match=message):
        read(name, "text\na", header=9)
