"""`modelyard list`."""

from modelyard.cli.console import emit, emit_table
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
