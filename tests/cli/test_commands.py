import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from typer.main import get_command

import modelyard
from modelyard.cli.app import app
from tests.cli.conftest import Cli, Spawn


def names_of(command: Any, path: str) -> Iterator[str]:
    yield path
    yield from (flag for parameter in command.params for flag in parameter.opts if flag.startswith("-"))
    for name, child in getattr(command, "commands", {}).items():
        yield from names_of(child, f"{path} {name}")


def test_the_manual_has_every_command_and_flag() -> None:
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "cli.md").read_text(encoding="utf-8")
    own_pages = re.findall(r"^\| `modelyard .*\]\((\w+\.md)\)", manual, re.MULTILINE)
    manual += "".join(page.read_text(encoding="utf-8") for page in docs.iterdir() if page.name in own_pages)
    names = set(names_of(get_command(app), "modelyard"))
    assert {"modelyard cache clear", "--column"} < names
    assert not [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", manual)]


def test_version(cli: Cli) -> None:
    assert cli("--version") == (0, f"modelyard {modelyard.__version__}\n", "")


def test_starting_imports_nothing_slow() -> None:
    program = "import sys, modelyard.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "onnxruntime", "pydantic_core", "huggingface_hub", "rich.console"} & set(modules)


def test_list_names_defaults_and_owners(cli: Cli) -> None:
    status, out, _ = cli("list")
    assert status == 0
    assert re.search(r"^text-generation +HuggingFaceTB/SmolLM2-135M-Instruct$", out, re.MULTILINE)
    assert re.search(r"^llama +text-generation +modelyard\.models\.\S+$", out, re.MULTILINE)


@pytest.mark.parametrize(("command", "status"), [("list", 0), ("doctor", 1)])
def test_a_broken_plugin_is_reported(spawn: Spawn, tmp_path: Path, command: str, status: int) -> None:
    package = tmp_path / "acme-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[modelyard.plugins]\nshaky = acme_plugin\n")
    (tmp_path / "acme_plugin.py").write_text("raise ValueError('[/oops]')")
    process = spawn(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert re.search(r"shaky.*acme.*ValueError: \[/oops\]", process.communicate()[0].decode())
    assert process.returncode == status


def test_doctor_passes_an_install_with_no_gpu(cli: Cli, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("modelyard.runtime.devices.gpu_problem", lambda: "there is no driver.")
    status, out, _ = cli("doctor")
    assert status == 0
    assert "not available: there is no driver." in out


def test_doctor_says_which_kernels_run_and_why(cli: Cli, monkeypatch: pytest.MonkeyPatch) -> None:
    from modelyard import kernels

    assert f"{kernels.support().name}: {kernels.support().reason}" in cli("doctor")[1] or not kernels.support().library
    monkeypatch.setenv(kernels.VARIABLE, "sse2")
    status, out, _ = cli("doctor")
    assert (status, "MODELYARD_KERNELS is 'sse2'" in out) == (1, True)

    monkeypatch.delenv(kernels.VARIABLE)
    monkeypatch.setattr("numpy._core._multiarray_umath.__cpu_features__", {})
    monkeypatch.setattr(kernels, "_support", kernels._support.__wrapped__)
    status, out, _ = cli("doctor")
    assert (status, "portable, which is slower: this processor lacks" in out) == (0, True)


def test_doctor_prints_the_repair_for_two_wheels(cli: Cli, monkeypatch: pytest.MonkeyPatch) -> None:
    wheels = {"onnxruntime": "1.32.0", "onnxruntime-gpu": "1.32.0"}
    monkeypatch.setattr("modelyard.runtime.library.installed_wheels", lambda: wheels)
    status, out, _ = cli("doctor")
    assert status == 1
    assert "pip uninstall" in out


def test_doctor_finds_a_cache_that_cannot_be_written(cli: Cli, monkeypatch: pytest.MonkeyPatch) -> None:
    Path("file").touch()
    monkeypatch.setenv("MODELYARD_CACHE", "file/cache")
    status, out, _ = cli("doctor")
    assert status == 1
    assert "Set MODELYARD_CACHE" in out


def test_cache_lists_and_clears(cli: Cli, tiny_llama: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("MODELYARD_CACHE", str(tmp_path / "cache"))
    assert cli("cache")[:2] == (0, "")
    cli("run", "text-generation", "hi", "-m", tiny_llama, "-s", "max_new_tokens=1", "-s", "device=cpu")
    assert re.search(rf"{re.escape(str(tiny_llama))} .* fp32 +cpu", cli("cache").out)

    assert cli("cache", "clear", "other").status == 1
    assert cli("cache").out
    assert cli("cache", "clear", os.path.relpath(tiny_llama)).status == 0
    assert not cli("cache").out


def test_an_export_streams_what_its_source_returns(cli: Cli, tiny_llama: Path) -> None:
    source = "text-generation", "--model", tiny_llama
    expected = json.loads(cli("run", *source, "hello", "--json", "-s", "max_new_tokens=8").out)["text"]
    assert cli("export", *source, "exported").status == 0
    assert expected
    assert cli("run", "exported", "hello", "-s", "max_new_tokens=8").out == f"{expected}\n"
