"""What reaches a terminal is text, and Ctrl-C is quiet from the start."""

import sys
from pathlib import Path

import pytest

from tests.images.pictures import save_image_model
from tests.isolation import started_python

NAME, SHOWN = "a\nb\x1b[2J\x9b", r"a\nb\x1b[2J\x9b"


def test_a_files_name_stays_text_in_every_message(cli, echo):
    assert cli("run", echo, "-i", NAME, "-o", "out.jsonl").err == f"Error: There is no file {SHOWN}.\n"
    Path(f"{NAME}.csv").write_text("text\nfail\n")
    said = [cli("run", echo, "-i", f"{NAME}.csv", "-o", f"{NAME}.jsonl").err]

    Path(NAME).mkdir()
    for name in (f"{NAME}.png", f"{NAME.upper()}.png", f"other.{NAME}"):
        Path(NAME, name).write_text("not an image")
    command = ["run", "image-classification", "-m", save_image_model(Path("vit"), "vit"), NAME]
    said += [cli(*command).err, cli(*command, "-o", "out").err]
    assert "would be both" in said[-1]
    for err in said:
        assert SHOWN in err
        assert not {"\x1b", "\x9b"} & set(err)
        assert "a\nb" not in err


@pytest.mark.parametrize(("terminal", "out"), [(True, "<a\\x1b]0;b\\x07>\n"), (False, "<a\x1b]0;b\x07>\n")])
def test_a_models_text_is_exact_in_a_pipe_and_harmless_on_a_terminal(cli, words, monkeypatch, terminal, out):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert cli("run", words, "a\x1b]0;b\x07").out == out


@pytest.mark.parametrize("module", ["typer", "modelyard.cli.run", "pydantic"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_ctrl_c_during_an_import_ends_quietly(module, wrapped):
    """A compiled module turns it into an ImportError."""
    code = f"""
        import runpy, signal, sys

        class Interrupting:
            def find_spec(self, name, *_):
                try:
                    name == {module!r} and signal.raise_signal(signal.SIGINT)
                except KeyboardInterrupt as error:
                    raise ImportError("initialization failed") if {wrapped} else error

        sys.meta_path.insert(0, Interrupting())
        runpy.run_module("modelyard", run_name="__main__")
    """
    with started_python(code, "list") as process:
        assert (*process.communicate(), process.returncode) == ("", "", 130)
