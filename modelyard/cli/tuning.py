"""`modelyard tuning`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import modelyard
from modelyard.cli.console import emit, note

if TYPE_CHECKING:
    from modelyard.tuning import TuningResults

app = typer.Typer(no_args_is_help=True, help="Extract, embed, merge and print ONNX Runtime's tuning results.")

JsonOutput = Annotated[Path, typer.Argument(metavar="OUT.json", help="The file to write.")]
Files = Annotated[list[Path], typer.Argument(metavar="JSON...", help="Files of results. The first value wins.")]


@app.command()
def extract(model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.")], output: JsonOutput) -> None:
    """Write a model's embedded results to a JSON file."""
    _report(modelyard.tuning.extract(model, output), output)


@app.command()
def embed(
    output: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The model to write. It may be IN.onnx.")],
    model: Annotated[Path, typer.Argument(metavar="IN.onnx", help="The model to read.")],
    files: Files,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace results that the model has.")] = False,
) -> None:
    """Write a copy of a model that holds the results."""
    _report(modelyard.tuning.embed(output, model, *files, force=force), output)


@app.command()
def merge(output: JsonOutput, files: Files) -> None:
    """Join files of results, by provider and validators."""
    _report(modelyard.tuning.merge(output, *files), output)


@app.command()
def pprint(file: Annotated[Path, typer.Argument(metavar="FILE", help="A JSON file, or an .onnx file.")]) -> None:
    """Print the results in a file."""
    emit(modelyard.tuning.describe(file))


def _report(results: "list[TuningResults]", output: Path) -> None:
    count = sum(len(kernels) for entry in results for kernels in entry["results"].values())
    note(f"Wrote {count:,} result(s) for {len(results)} kind(s) of machine to {output}.")
