"""`modelyard run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from modelyard.cli.arguments import ModelName, Settings, Target, open_pipeline


def run(
    target: Target,
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="INPUT", help="With none, each line of stdin is an input.")
    ] = None,
    model: ModelName = None,
    settings: Settings = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each input as a user's message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each whole result as a line of JSON.")] = False,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", metavar="FILE", help="A text, JSONL, CSV or TSV file of inputs.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The JSONL file to write, or to resume.")
    ] = None,
    column: Annotated[
        str | None, typer.Option("--column", metavar="NAME", help="The column or field of --input to use.")
    ] = None,
) -> None:
    """Run a pipeline on arguments, stdin or a whole file."""
    if source is None:
        if output is not None or column is not None:
            raise typer.BadParameter("--output and --column need --input FILE.")
        from modelyard.cli.answers import answer_all, converse
        from modelyard.cli.rows import argument_rows, stdin_rows

        with open_pipeline(target, model, settings) as pipe:
            if not inputs and sys.stdin.isatty():
                converse(pipe, stdin_rows(), chat=chat, as_json=as_json)
                return
            raise typer.Exit(
                answer_all(pipe, argument_rows(inputs) if inputs else stdin_rows(), chat=chat, as_json=as_json)
            )

    if output is None:
        raise typer.BadParameter("--input needs --output FILE.jsonl.")
    if inputs:
        raise typer.BadParameter("give inputs as arguments or with --input, not both.")
    from modelyard.cli.batch import run_file

    raise typer.Exit(run_file(lambda: open_pipeline(target, model, settings), source, output, column=column, chat=chat))
