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
) -> None:
    """Write a pipeline's ONNX graphs, for one device and precision."""
    with open_pipeline(target, model, settings) as pipe:
        pipe.export(folder)
    note(f"Exported to {folder}.")
