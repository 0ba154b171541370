import pytest

from modelyard.config.formats import MAX_BYTES, parse_file
from modelyard.errors import ConfigError

TREE = {"task": "écho", "model": {"source": "a/b", "threads": 2}, "pipeline": {"stop": ["\n", "。"]}}
TEXTS = {
    ".json": '{\n"task": "écho",\n"model": {"source": "a/b", "threads": 2},\n"pipeline": {"stop": ["\\n", "。"]}\n}\n',
    ".yaml": 'task: écho\nmodel:\n  source: a/b\n  threads: 2\npipeline:\n  stop: ["\\n", 。]\n',
    ".toml": 'task = "écho"\n[model]\nsource = "a/b"\nthreads = 2\n[pipeline]\nstop = ["\\n", "。"]\n',
}
SAVED_AS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", "\n\n"),
    "no final newline": str.rstrip,
}
ALIASES = "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_every_format_and_way_of_saving_reads_the_same(tmp_path, suffix, saved_as):
    path = tmp_path / f"config{suffix}"
    path.write_bytes(SAVED_AS[saved_as](TEXTS[suffix]).encode())
    assert parse_file(path) == TREE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ini", "", r"ends in \.json, \.toml"),
        ("a.json", None, "No such file"),
        ("a.json", '{\n"task": }', "line 2"),
        ("a.yaml", "task: a\n b: [", "line 2"),
        ("a.toml", "\ntask = ", "Invalid value"),
        ("a.json", '{"task": "a", "task": "b"}', "'task' appears twice"),
        ("a.YML", "model:\n  source: a\n  source: b", "'source' appears twice"),
        ("a.yaml", "", "keys and values"),
        ("a.json", "[]", "keys and values"),
        ("a.yaml", "task: é".encode("utf-16"), "Save it as UTF-8"),
        ("a.yaml", "task: !!python/name:os.getcwd", "python/name"),
        ("a.yaml", "a: &a [*a]", "nests deeper"),
        pytest.param("a.json", "[" * 100_000, "nests deeper", id="deep"),
        pytest.param("a.yaml", ALIASES, "more than 500,000 values", id="aliases"),
        pytest.param("a.toml", " " * (MAX_BYTES + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    path = tmp_path / name
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError, match=message) as caught:
        parse_file(path)
    assert str(path) in str(caught.value)
