import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from modelyard.cli import main
from modelyard.registry import PIPELINES


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


Cli = Callable[..., Outcome]
Spawn = Callable[..., "subprocess.Popen[bytes]"]


@pytest.fixture(scope="module")
def toys(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    folder = tmp_path_factory.mktemp("toys")
    shutil.copy(Path(__file__).with_name("toys.py"), folder / "cli_toys.py")
    for task in ("echo", "words"):
        (folder / f"{task}.json").write_text(json.dumps({"task": task, "imports": ["cli_toys"]}))
    yield folder
    for task in ("echo", "words"):
        PIPELINES.modules.pop(task, None)
    sys.modules.pop("cli_toys", None)


@pytest.fixture
def echo(toys: Path) -> Path:
    return toys / "echo.json"


@pytest.fixture
def words(toys: Path) -> Path:
    return toys / "words.json"


@pytest.fixture
def cli(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> Cli:
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments: object) -> Outcome:
        monkeypatch.setattr(sys, "argv", ["modelyard", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def spawn(tmp_path: Path) -> Iterator[Spawn]:
    """Starts the command as a process with pipes, and kills it when the test ends."""
    with ExitStack() as stack:

        def start(*arguments: object, **keywords: Any) -> "subprocess.Popen[bytes]":
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [sys.executable, "-m", "modelyard", *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **pipes | keywords))
            stack.callback(process.kill)
            return process

        yield start
