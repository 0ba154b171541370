"""The table of commands, and the one place where errors and warnings become messages."""

import io
import sys
import warnings
from typing import Annotated

import typer

from modelyard import ModelyardError, __version__
from modelyard.cli import cache, commands, doctor, info, run, serve, tuning
from modelyard.cli.console import Status, emit, note
from modelyard.errors import InputError, StorageError, was_interrupted

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("run", cls=run.RunCommand)(run.run)
app.command("serve")(serve.serve)
app.command("info")(info.info)
app.command("list")(commands.list_registered)
app.command("export")(commands.export)
app.command("verify")(commands.verify)
app.add_typer(tuning.app, name="tuning")
app.add_typer(cache.app, name="cache")
app.command("doctor")(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        emit(f"modelyard {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run models by task and name, on ONNX Runtime."""


def run_command() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # a pipe on Windows has a legacy code page
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(*f"Warning: {message}".split("\n"))
        try:
            app(prog_name="modelyard")
        except ModelyardError as error:
            if was_interrupted(error):
                raise
            names_files = isinstance(error, InputError | StorageError)  # so a line break is part of a name
            note(*[f"Error: {error}"] if names_files else f"Error: {error}".split("\n"))
            sys.exit(Status.ERROR)
