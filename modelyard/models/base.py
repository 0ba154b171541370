"""The base of every model."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, ClassVar, Self

from modelyard.config import LoadOptions
from modelyard.errors import ConfigError, ModelError
from modelyard.hub import LocalFolder, Repository
from modelyard.models.choice import check_source, check_unnamed_head, choose_model, choose_task
from modelyard.models.source import Source, open_source
from modelyard.registry import MODELS, build_from_cfg, known_keys
from modelyard.registry.arguments import from_folder, offered, takes_known_keys
from modelyard.registry.tasks import task_named
from modelyard.runtime.devices import choose_device

# A constructor's signature is ModelScope's, and has no place for where its folder came from.
_loading: ContextVar[Repository | None] = ContextVar("loading", default=None)


class Model:
    """Something loaded from a folder, that a pipeline's `forward` calls.

    Register a subclass in `MODELS`, under its task and the name that a config's `model.type` gives. Its constructor
    receives the folder and the other keys of that section.
    """

    device = "cpu"
    backend_kind: ClassVar[str | None] = None
    """What runs it: "graphs" that are built from weights, a ready ONNX "file", "torch" or "ranks"."""

    described_as: ClassVar[str] = "a model"
    """What a pipeline that needs this kind of model calls it."""

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        self.model_dir = str(model_dir)
        self.device = str(choose_device(device, auto_gpu=False))
        self.options = options
        loading = _loading.get()
        self.repository = loading if loading and loading.folder == Path(model_dir) else LocalFolder(model_dir)
        self.config: dict[str, Any] = {"source": self.repository.source, "type": _name_of(type(self)), **options}

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, task: str | None = None, device: str | None = None, **options: Any
    ) -> Self:
        """Load a hub id or a folder. `options` are the keys of a config's `model` section, such as `precision`.

        Called on a base of registered classes, the folder's files and `task` choose one. Any other class loads itself.
        """
        classes = {each for group in MODELS.modules.values() for each in group.values()}
        if cls not in classes and any(issubclass(each, cls) for each in classes):
            source = open_source({**options, "source": name_or_path})
            found = choose_model(source, task_named(task).name or choose_task(source, cls))
            if not issubclass(found, cls):
                raise ModelError(f"{name_or_path} holds a {found.__name__}, which is not a {cls.__name__}.")
        else:
            source, found = open_source({**options, "source": name_or_path, "type": _name_of(cls)}), cls
        found.check_options(source.options, "from_pretrained", "")
        model: Self = load_model(found, source, device)
        return model

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        """Which of a repository's files to download and to save. Override it to take fewer than all."""
        return repository.files

    @classmethod
    def check_options(cls, options: Mapping[str, Any], origin: str, prefix: str) -> None:
        """Refuse options that the constructor would refuse or ignore, before anything is downloaded."""
        if takes_known_keys(cls):
            cls._load_options(options, origin, prefix)

    @classmethod
    def _load_options(cls, options: Mapping[str, Any], origin: str = "model", prefix: str = "") -> Any:
        """The options, checked against what this kind of model can honour."""
        if options and cls.__init__ is Model.__init__:
            raise ConfigError(f"{origin}: unknown key '{prefix}{next(iter(options))}'. {cls.__name__} takes none.")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise ModelError(f"{type(self).__name__} has no forward method. Run it through a pipeline.")

    def prepare(self) -> None:
        """Get ready to run. It is called once the constructor is done, and again by each pipeline."""

    def run_hook(self, hook: Callable[..., Any], inputs: Any, /, **options: Any) -> Any:
        """Call a pipeline's `forward` or `stream`. A model that works on other things than arrays converts here."""
        return hook(inputs, **options)

    def export(self, folder: Path, **options: Any) -> dict[str, Any]:
        """Write ONNX graphs, and the files that go with them. Returns the device and precision that they are for."""
        raise ModelError(f"{type(self).__name__} has no ONNX graph to export. Use save_pretrained.")

    def close(self) -> None:
        """Free what the model holds."""


def load_model(cls: type[Model], source: Source, device: str | None) -> Any:
    """Fetch a class's files and construct it, with the user's options over the folder's."""
    check_source(source, cls)
    repository = source.repository
    known = () if cls.__init__ is Model.__init__ else LoadOptions.model_fields
    options = {**from_folder(cls, source.folder_config.model, known), **source.options}
    repository.fetch(cls.files(repository))
    arguments = {**options, "type": cls, "model_dir": str(repository.folder)}
    context = copy_context()
    context.run(_loading.set, repository)
    model = context.run(build_from_cfg, arguments, MODELS, default_args=offered(cls, device=device))
    model.repository, model.config = repository, {**source.pinned, **options}
    named = str(source.folder_config.model.get("type"))
    if any(group.get(named) is cls for group in MODELS.modules.values()):
        model.config.setdefault("type", named)  # saving writes this config over the file that named the class
    model.prepare()
    check_unnamed_head(source, cls)
    return model


def _name_of(cls: type) -> str | type:
    """What a config calls a class: its registered name, or else the class itself."""
    entry = MODELS.entry_of(cls)
    return entry.name if entry else cls
