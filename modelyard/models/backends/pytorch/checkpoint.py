"""The base of models that transformers runs, in the place of a graph."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from modelyard.errors import ConfigError, ModelError, PipelineError, warn
from modelyard.files import read_settings
from modelyard.hub import Repository
from modelyard.models.adapted import merged_copy
from modelyard.models.backends.pytorch.library import blamed, import_transformers, load_pretrained
from modelyard.models.backends.pytorch.placement import DTYPES, place, torch_options
from modelyard.models.choice import check_format
from modelyard.models.lora import adapter_files
from modelyard.models.protocols import Checkpoint
from modelyard.models.source import CONFIG_NAME, Source
from modelyard.models.weights import weight_files
from modelyard.registry import known_keys

UNSTATED_POSITIONS = 4096  # for architectures whose positions have no end


class TransformersModel(Checkpoint):
    """It is chosen when the user asks for `backend="torch"`, and for an architecture that has no class of its own."""

    backend_kind = "torch"
    kind: ClassVar[str]  # for messages
    encoder_decoder: ClassVar[bool | None]  # whether its checkpoints are; None for either

    @known_keys
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        super().__init__(model_dir, device="cpu", **options)
        loading, folder = torch_options(options), Path(model_dir).absolute()
        self.checkpoint_config = read_settings(folder / CONFIG_NAME)
        auto_class = self._require_auto_class(self.checkpoint_config, str(folder))
        placed = place(device, loading.threads)
        self.device, self.precision = str(placed), loading.precision or ("fp16" if placed.kind == "cuda" else "fp32")

        with blamed(f"transformers cannot load {folder}"), merged_copy(folder) as merged:
            module, report = load_pretrained(auto_class, merged, DTYPES[self.precision])
        if missing := sorted(filter(self.needs, report["missing_keys"])):  # transformers fills them at random
            raise ModelError(
                f"The weights in {folder} lack {len(missing)} tensor(s), such as {missing[0]!r}, that "
                f"{type(module).__name__} needs. The checkpoint is of another kind, or does not match its config.json."
            )
        self.missing_weights: list[str] = sorted(report["missing_keys"])
        self.unused_weights: list[str] = sorted(report["unexpected_keys"])
        self._module = module.to(self.device)
        self.loaded()
        if loading.backend is None:
            warn(
                f"{self.repository.source} runs on torch, which is the slower path, and not on an ONNX graph. "
                "Pass backend='torch' to choose that without this notice, or backend='onnx' to see why."
            )

    @property
    def module(self) -> Any:
        """transformers' own model."""
        if self._module is None:
            raise PipelineError("This model is closed.")
        return self._module

    @classmethod
    def auto_class(cls, config: Mapping[str, Any]) -> str | None:
        """The name of the transformers class that loads such a checkpoint for these tasks, if there is one."""
        raise NotImplementedError

    def loaded(self) -> None:
        """Finish the set-up, now that `module` is there."""

    def needs(self, tensor: str) -> bool:
        """Whether the results depend on the tensor of that name."""
        return True

    @classmethod
    def check_source(cls, source: Source) -> None:
        """Refuse what transformers cannot run, before its weights are downloaded."""
        name = source.repository.source
        if source.folder_config.export:
            raise ConfigError(f"{name} is an export, which has no weights for torch. Load its source model.")
        check_format(source)
        cls._require_auto_class(source.checkpoint_config, name)

    @classmethod
    def fits(cls, source: Source) -> bool:
        """Whether it is a checkpoint of this class's kind."""
        config, name = source.checkpoint_config, source.repository.source
        model_type, two_stacks = config.get("model_type"), bool(config.get("is_encoder_decoder"))
        if not (isinstance(model_type, str) and source.has_weights and cls.encoder_decoder in (None, two_stacks)):
            return False
        import_transformers(
            f"{name} has the model type {model_type}, which has no ONNX graph here. Running it on torch"
        )
        if cls.auto_class(config) is None and not config.get("auto_map"):
            return False
        cls.check_source(source)
        return True

    @classmethod
    def _require_auto_class(cls, config: Mapping[str, Any], name: str) -> str:
        model_type, version = config.get("model_type"), import_transformers().__version__
        if not isinstance(model_type, str):
            raise ModelError(f"{name} has no {CONFIG_NAME} with a model_type, which the torch backend needs.")
        if config.get("quantization_config"):
            raise ModelError(f"{name} is already quantised, which modelyard does not run. Use the model's source.")
        if (found := cls.auto_class(config)) is None:
            remote = " modelyard never runs the code that its auto_map names." if config.get("auto_map") else ""
            raise ModelError(f"transformers {version} cannot run {name}, a {model_type} model, as {cls.kind}.{remote}")
        return found

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        return [*cls.side_files(repository), *weight_files(repository), *adapter_files(repository.files)]

    @classmethod
    def check_options(cls, options: Mapping[str, Any], origin: str, prefix: str) -> None:
        torch_options(options, origin, prefix)

    def close(self) -> None:
        self._module = None

    def positions(self, side: str) -> int:
        """The longest sequence that the `encoder` or the `decoder` takes."""
        config = getattr(self.module.config, side, None) or self.module.config.get_text_config()
        names = (f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len")
        stated = next((n for name in names if isinstance(n := getattr(config, name, 0), int) and n > 0), 0)
        # RoBERTa and its kin count their positions from after the padding token's.
        tables = [part for name, part in self.module.named_modules() if name.endswith("embeddings.position_embeddings")]
        skipped = [table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None) is not None]
        return int(stated - max(skipped, default=0)) if stated else UNSTATED_POSITIONS


def known_as(config: Mapping[str, Any], mapping: str) -> bool:
    """Whether one of transformers' mappings from configs to models has this type, built in or registered."""
    library, model_type = import_transformers(), config["model_type"]
    return model_type in library.CONFIG_MAPPING and library.CONFIG_MAPPING[model_type] in getattr(library, mapping)
