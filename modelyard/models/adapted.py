"""A base model and an adapter as one repository, so that whatever reads a model's folder needs to know only one."""

import contextlib
import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.config.folder import FILE_NAME
from modelyard.errors import ConfigError, HubError, ModelError, StorageError, blaming, os_errors_as
from modelyard.files import read_settings, staged_file, write_json
from modelyard.hub import LocalFolder, Repository, open_repository
from modelyard.hub.repository import Header, list_files
from modelyard.models.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TOKEN_TABLE, LoraConfig, adapter_files, plain_name
from modelyard.models.weights import CONFIG_NAME, final_tensors, header_of, open_tensors, weight_files
from modelyard.runtime import graph_cache

_ADAPTER = re.compile(r"adapter_(?:config\.json|model\.\w+)")
_WEIGHTS = re.compile(r"(?:model|pytorch_model)[^/]*\.(?:safetensors|bin)(?:\.index\.json)?")
_VOCABULARY = re.compile(r"tokenizer\.json|vocab\.\w+|merges\.txt|[^/]*\.(?:model|spm)")
_TOKENIZER_SETTINGS = re.compile(r"(?:special_tokens_map|added_tokens)\.json|.*chat_template.*\.jinja")
_LABELS = re.compile(r"(?:classifier|score|classification_head)(?:\.out_proj|\.1)?\.weight")
_CLASS_ENDS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}
_TASK_FILES = (FILE_NAME, "modules.json")  # they name the base's task, which a new head replaces
_ADVICE = "Set MODELYARD_CACHE to a folder that can hold symbolic links."


class Adapted(Repository):
    """Its folder, in modelyard's cache, links to the base's files and to the adapter's, which come first.

    Only `config.json` is its own. With no adapter, it hides the one that lies beside the base's weights.
    """

    def __init__(self, base: Repository, adapter: Repository | None) -> None:
        self.adapter, self._base = adapter, base
        self.source, self.revision = base.source, base.revision
        self.listing_error = base.listing_error
        pair = repr((base.folder, adapter and adapter.folder))
        self.folder = graph_cache.root() / "adapted" / hashlib.sha256(pair.encode()).hexdigest()[:16]
        self._owners = _owners(base, adapter)
        base.fetch([CONFIG_NAME])
        stated = read_settings(base.folder / CONFIG_NAME)
        config = _adapted_config(stated, adapter) if adapter else stated
        if _heads(config) - _heads(stated):
            for name in _TASK_FILES:
                if self._owners.get(name) is not adapter:
                    self._owners.pop(name, None)
        self.files = frozenset(self._owners)
        with os_errors_as(StorageError, f"Cannot write {self.folder}", _ADVICE):
            self._drop_outdated_links()
            if read_settings(self.folder / CONFIG_NAME, optional=True) != config:
                with staged_file(self.folder / CONFIG_NAME) as staging:
                    write_json(staging, config)

    @property
    def pinned(self) -> str | dict[str, str] | bool:
        """The value of the key `adapter` that opens this very version again."""
        if self.adapter is None:
            return False
        source, revision = self.adapter.source, self.adapter.revision
        return {"source": source, "revision": revision} if revision else source

    def fetch(self, names: Iterable[str]) -> None:
        wanted = self.files.intersection(names) - {CONFIG_NAME}
        for owner in filter(None, (self.adapter, self._base)):
            owner.fetch([name for name in wanted if self._owners[name] is owner])
        with os_errors_as(StorageError, f"Cannot write {self.folder}", _ADVICE):
            for name in wanted:
                if not (link := self.folder / name).exists():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    staging = self.folder.with_name(f".{uuid.uuid4().hex}")  # another process may be doing the same
                    staging.symlink_to(self._owners[name].folder / name)
                    staging.replace(link)

    def has_fetched(self, name: str) -> bool:
        return self._owners[name].has_fetched(name)

    def size(self, name: str) -> int:
        return self._owners[name].size(name)

    def header(self, name: str) -> Header | None:
        return self._owners[name].header(name)

    def _drop_outdated_links(self) -> None:
        """Either folder may have gained or lost a file since the last time."""
        for name in list_files(self.folder) - {CONFIG_NAME}:
            owner, link = self._owners.get(name), self.folder / name
            with contextlib.suppress(FileNotFoundError):
                if link.is_symlink() and not (owner and link.readlink() == owner.folder / name):
                    link.unlink()


def adapter_of(repository: Repository) -> Repository | None:
    return repository.adapter if isinstance(repository, Adapted) else None


def open_base(adapter: Repository, *, local_files_only: bool) -> Repository:
    """The model that an adapter was trained on: the one beside it, else the one that its config names."""
    if _has_base(adapter):
        return adapter
    config = _config_of(adapter)
    advice = f"Give its base as the model, with adapter={adapter.source!r}"
    if not (name := config.base_model_name_or_path):
        raise ModelError(f"{adapter.source} is an adapter, and names no base model. {advice}.")
    if adapter.revision:  # it is on a hub, so its base is too, and never a path on this machine
        name = f"{adapter.source.rpartition('://')[0] or 'hf'}://{name}"
    with blaming(f"{adapter.source} is an adapter for {name}. {advice}, or mend this", kinds=(HubError,)):
        revision = None if os.path.isdir(name) else config.revision
        return open_repository(name, revision=revision, local_files_only=local_files_only)


@contextlib.contextmanager
def merged_copy(folder: Path) -> Iterator[Path]:
    """The folder as transformers can read it without peft. If it has an adapter, that is a copy which holds the sum."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    source = LocalFolder(folder)
    files = [folder / name for name in weight_files(source) if not name.endswith(".json")]
    readers = final_tensors({name: read for path in files for name, read in open_tensors(path).items()}, folder)
    with graph_cache.scratch(f"merged {folder}") as copy:
        try:
            for path in folder.iterdir():
                if not (_WEIGHTS.fullmatch(path.name) or _ADAPTER.fullmatch(path.name)):
                    (copy / path.name).symlink_to(path.absolute())
            save_file(
                {name: np.asarray(read(), order="C") for name, read in readers.items()}, copy / "model.safetensors"
            )
        except (OSError, SafetensorError) as error:
            raise StorageError(f"Cannot write the merged weights to {copy}: {error}") from error
        yield copy


def _heads(config: Mapping[str, Any]) -> set[str]:
    return set(re.findall(r"For(?:\w+Classification|QuestionAnswering)\b", str(config.get("architectures"))))


def _has_base(adapter: Repository) -> bool:
    return CONFIG_NAME in adapter.files and any(map(_WEIGHTS.fullmatch, adapter.files))


def _config_of(adapter: Repository) -> LoraConfig:
    if len(adapter_files(adapter.files)) < 2:
        is_left_over = ADAPTER_CONFIG in adapter.files and _has_base(adapter)
        raise adapter.listing_error or ModelError(
            f"{adapter.source} is not a whole adapter: it needs {ADAPTER_CONFIG}, with {' or '.join(ADAPTER_WEIGHTS)}."
            + " To run the weights beside it as they are, pass adapter=False." * is_left_over
        )
    adapter.fetch([ADAPTER_CONFIG])
    return LoraConfig.read(adapter.folder)


def _owners(base: Repository, adapter: Repository | None) -> dict[str, Repository]:
    """Which of the two each file comes from. A tokenizer's files are never taken from both."""
    if CONFIG_NAME not in base.files:
        raise base.listing_error or ConfigError(f"{base.source} has no {CONFIG_NAME}, so it is no base for an adapter.")
    own = {name: adapter for name in adapter.files if not _WEIGHTS.fullmatch(name)} if adapter else {}
    hidden = [_ADAPTER]
    if any(map(_VOCABULARY.fullmatch, own)):
        hidden.append(_VOCABULARY)
    if "tokenizer_config.json" in own:
        hidden.append(_TOKENIZER_SETTINGS)
    return {name: base for name in base.files if not any(each.fullmatch(name) for each in hidden)} | own


def _adapted_config(base: Mapping[str, Any], adapter: Repository) -> dict[str, Any]:
    """PEFT saves no `config.json`, so a new head and a resized vocabulary show only in the adapter's own files."""
    lora = _config_of(adapter)
    lora.check_base(base)
    adapter.fetch([CONFIG_NAME])
    own = read_settings(adapter.folder / CONFIG_NAME, optional=True)
    own.pop("quantization_config", None)  # it says how the base was held during training
    config = {**base, **own}
    if config.get("model_type") != base.get("model_type"):
        raise ModelError(f"{adapter.source} is for a {own['model_type']} model, not a {base.get('model_type')} one.")

    if saved_by := (lora.auto_mapping or {}).get("base_model_class"):
        config["architectures"] = [saved_by]
    elif end := _CLASS_ENDS.get(lora.task_type or ""):
        names = config.get("architectures") or [""]
        config["architectures"] = [re.sub(r"For[A-Z]\w+|(?:LMHead)?Model$", "", str(names[0])) + end]

    for stored, tensor in header_of(adapter, adapter_files(adapter.files)[1]).items():
        name, rows = plain_name(stored), tensor.shape[0] if tensor.shape else 0
        if TOKEN_TABLE.fullmatch(name):
            if isinstance(text := config.get("text_config"), dict):
                config["text_config"] = {**text, "vocab_size": rows}
            else:
                config["vocab_size"] = rows
        elif _LABELS.fullmatch(name) and rows != len(config.get("id2label") or ()):
            config = {key: value for key, value in config.items() if key not in ("label2id", "num_labels")}
            config["id2label"] = {str(place): f"LABEL_{place}" for place in range(rows)}
    return config
