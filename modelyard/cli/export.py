"""`modelyard export`."""

from pathlib import Path
from typing import Annotated

import typer

from modelyard.cli.arguments import ModelName, Settings, Target, open_pipeline
from modelyard.cli.console import note


def export(
    target: Target,
    path: Annotated[Path, typer.Argument(metavar="PATH", help="The folder to write or, with --single-file, the file.")],
    model: ModelName = None,
    settings: Settings = None,
    int32_inputs: Annotated[bool, typer.Option("--int32-inputs", help="An encoder takes int32, not int64.")] = False,
    external_data: Annotated[
        bool | None, typer.Option(help="Put weights in a file beside the graph. Unset, only an encoder holds its own.")
    ] = None,
    single_file: Annotated[
        bool, typer.Option("--single-file", help="Write the whole pipeline as one graph, from input to result.")
    ] = False,
) -> None:
    """Write a pipeline's ONNX graphs, for one device and precision."""
    options = {name: True for name, given in (("int32_inputs", int32_inputs), ("single_file", single_file)) if given}
    if external_data is not None:
        options["external_data"] = external_data
    with open_pipeline(target, model, settings) as pipe:
        pipe.export(path, **options)
    note(f"Exported to {path}.")
