"""A model folder's `configuration.json`: ModelScope's file, to which a saved pipeline adds one section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator

from modelyard.config.loading import MACHINE_KEYS, AdapterSource, Precision
from modelyard.config.records import Record, check
from modelyard.config.user import preprocessor_steps
from modelyard.errors import ModelError
from modelyard.files import read_settings
from modelyard.registry.tasks import task_named

FILE_NAME = "configuration.json"
FORMAT_VERSION = 1


class Export(Record):
    """What an exported folder's graphs were built for."""

    device: Literal["cpu", "cuda"]
    precision: Precision
    source: str | None = None  # the hub model that they came from
    revision: str | None = None
    adapter: AdapterSource | Literal[False] | None = None  # the one that is merged in them, where it is on a hub too


class Saved(Record):
    format_version: int
    files: list[str] = []
    export: Export | None = None


class FolderConfig(Record, extra="ignore"):
    """Someone else wrote this file, so keys with no meaning here are passed over, and nothing in it runs code."""

    task: str | None = None
    model: dict[str, Any] = {}
    pipeline: dict[str, Any] = {}
    preprocessor: Annotated[list[dict[str, Any]], BeforeValidator(preprocessor_steps)] = []
    modelyard: Saved | None = None
    plugins: Any = None
    allow_remote: Any = None

    @field_validator("model", "pipeline", mode="before")
    @classmethod
    def _without_machine_keys(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if k not in MACHINE_KEYS} if isinstance(value, dict) else value or {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The folder's file, or an empty config where it has none."""
        path = folder / FILE_NAME
        values = read_settings(path, optional=True)
        match values.get("modelyard"):
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has format version {version}, and this modelyard reads up to {FORMAT_VERSION}. "
                    "Upgrade modelyard."
                )
        return check(cls, values, origin=str(path), error=ModelError)

    def serves(self, task: str | None) -> bool:
        """Whether its choices hold for this task. They do not if they were made for another."""
        return task_named(self.task).name in (None, task)

    def has_model_for(self, task: str | None) -> bool:
        """Whether its `model` section holds for this task: its own, or the one whose models its own runs."""
        return self.serves(task) or task_named(self.task).model_task == task

    @property
    def export(self) -> Export | None:
        return self.modelyard.export if self.modelyard else None

    @property
    def remote_code_note(self) -> str:
        """What to add to the error for a `type` that the folder names and nobody has registered."""
        if not (self.plugins or self.allow_remote):
            return ""
        return (
            f" Its {FILE_NAME} asks for {'plugins' if self.plugins else 'allow_remote'}, but modelyard never installs "
            "or runs a model folder's code: install a package that registers the class."
        )
