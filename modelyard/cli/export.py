"""`modelyard export`."""

from pathlib import Path
from typing import Annotated

import typer

from modelyard.cli.arguments import ModelName, Settings, Target, open_pipeline
from modelyard.cli.console import note


def export(
    target: Target,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write.")],
    model: ModelName = None,
    settings: Settings = None,
    int32_inputs: Annotated[bool, typer.Option("--int32-inputs", help="An encoder takes int32, not int64.")] = False,
    external_data: Annotated[
        bool | None, typer.Option(help="Put weights in a file beside the graph. Unset, only an encoder holds its own.")
    ] = None,
) -> None:
    """Write a pipeline's ONNX graphs, for one device and precision."""
    options = {"int32_inputs": True} if int32_inputs else {}
    if external_data is not None:
        options["external_data"] = external_data
    with open_pipeline(target, model, settings) as pipe:
        pipe.export(folder, **options)
    note(f"Exported to {folder}.")
