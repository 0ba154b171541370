"""`modelyard info`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from modelyard.cli.arguments import parse_settings
from modelyard.cli.console import emit, emit_table
from modelyard.errors import DeviceError
from modelyard.runtime.resources import host_memory

PROCESS_BYTES = 200 * 10**6  # Python, ONNX Runtime, a tokenizer and one short request


def info(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, modelscope://owner/name, or a folder.")],
    task: Annotated[str | None, typer.Option("--task", "-t", metavar="TASK", help="Unset, the model's own.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", "-s", metavar="KEY=VALUE", help="A load key, such as adapter=FOLDER.")
    ] = None,
) -> None:
    """Say whether a model will run here, and in how much memory, without downloading its weights."""
    from modelyard.pipelines.survey import survey

    keys = parse_settings(settings or [])
    found, free = survey(model, task, **keys), host_memory()[0]
    facts = {
        "Model": found.source,
        "Adapter": found.adapter,
        "Type": found.model_type,
        "Parameters": found.parameters and f"{found.parameters:,}",
        "Task": found.task,
        "Backend": found.backend,
        "Download": f"{decimal(found.to_download) if found.to_download else 'nothing'}, of {decimal(found.size)}",
        "Free memory": decimal(free),
    }
    for subject, fact in facts.items():
        if fact:
            emit(f"{subject:<13}{fact if fact.isprintable() else ascii(fact)}")
    if not found.memory:
        return
    fits = {precision: size + PROCESS_BYTES <= free for precision, size in found.memory.items()}
    emit("")
    emit_table(
        ("Precision", "Weights in memory", "Fits"),
        [(precision, decimal(size), "yes" if fits[precision] else "no") for precision, size in found.memory.items()],
    )
    if not fits.get(asked := keys.get("precision", ""), any(fits.values())):
        raise DeviceError(f"The model does not fit in the free memory, in {asked or 'any precision'}.")
