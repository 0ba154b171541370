"""`modelyard cache`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from modelyard.cli.console import emit_table, note
from modelyard.errors import ConfigError, suggest
from modelyard.runtime import graph_cache

app = typer.Typer()


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    """List the cached graphs."""
    if context.invoked_subcommand:
        return
    entries = sorted(graph_cache.entries(), key=lambda entry: (entry.source, entry.built))
    rows = [
        (entry.source, entry.graph, entry.precision, entry.device, decimal(entry.size), _when(entry.built))
        for entry in entries
    ]
    if rows:
        emit_table(("Model", "Graph", "Precision", "Device", "Size", "Built"), rows)
    note(f"{decimal(sum(entry.size for entry in entries))} in {graph_cache.root()}")


@app.command()
def clear(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="Only this model's graphs.")] = None,
) -> None:
    """Delete cached graphs. Each is built again when it is next needed."""
    entries = graph_cache.entries()
    if model is not None:
        names = {model, f"hf://{model}", f"modelscope://{model}", str(Path(model).resolve())}
        sources = {entry.source for entry in entries}
        if not names & sources:
            raise ConfigError(f"No graph of {model} is cached. {suggest(model, sources)}")
        entries = [entry for entry in entries if entry.source in names]
    for entry in entries:
        graph_cache.remove(entry)
    graph_cache.sweep()
    note(f"Freed {decimal(sum(entry.size for entry in entries))}.")


def _when(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"
