"""The commands that are one short function each: `modelyard list`, `export` and `verify`."""

from pathlib import Path
from typing import Annotated

import typer

from modelyard.cli.arguments import ModelName, Settings, Target, open_pipeline
from modelyard.cli.console import emit, emit_table, note
from modelyard.errors import ModelError
from modelyard.registry import MODELS, PIPELINES, PREPROCESSORS
from modelyard.registry.plugins import load_plugins
from modelyard.registry.tasks import task_named


def list_registered() -> None:
    """List the tasks and the registered classes, with their owners."""
    tasks = [(task, task_named(task).default_model or "none") for task in sorted(PIPELINES.modules)]
    emit_table(("Task", "Default model"), tasks)
    for registry, headings in (
        (PIPELINES, ("Pipeline", "Task", "Owner")),
        (MODELS, ("Model", "Task", "Owner")),
        (PREPROCESSORS, ("Preprocessor", "Field", "Owner")),
    ):
        emit("")
        emit_table(headings, [(entry.name, entry.group, entry.owner) for entry in registry.entries()])
    if broken := [(plugin.name, plugin.distribution, plugin.error) for plugin in load_plugins() if plugin.error]:
        emit("")
        emit_table(("Broken plugin", "Package", "Error"), broken)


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


def verify(
    target: Target,
    model: ModelName = None,
    settings: Settings = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The source model of an export that was made from a folder.")
    ] = None,
) -> None:
    """Compare a pipeline's graphs with transformers. Needs the torch extra."""
    from modelyard import verification

    with open_pipeline(target, model, settings) as pipe:
        try:
            print(verification.verify(pipe, reference=reference))
        except verification.VerificationError as error:
            print(error.report)
            raise ModelError("The pipeline differs from the reference by more than its precision allows.") from None
