"""Merges a LoRA adapter, as PEFT saves it, into a checkpoint's tensors. Each is merged in fp32, when it is read."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeInt

from modelyard.config import Record, check
from modelyard.errors import ModelError
from modelyard.files import read_settings
from modelyard.graphs.graph import Array
from modelyard.models.stacked_experts import LAYOUTS, Reader, Readers, Stacks

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
TOKEN_TABLE = re.compile(r"(?:.*\.)?(?:embed_tokens|embed_in|shared|tok_embeddings|word_embeddings|wte)\.weight")

# PEFT turns a variant on with a key of one of these forms, so one that is newer than this file is refused too.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
_MERGEABLE = re.compile(r"use_(?:dora|rslora)|(?:astra|corda|eva|loftq|lora_ga|runtime)_config")
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica")  # these leave the base's weights alone

_ADVICE = "If PEFT can, save the result of its merge_and_unload(), and load that."

_FACTOR = re.compile(r"(.+)\.(lora_(?:[AB](?=\.weight)|B\.bias|embedding_[AB]|magnitude_vector))(?:\.weight)?")
_ROWS = ".token_adapter.trainable_tokens_delta"
_FROZEN = re.compile(r"(?:\.token_adapter)?\.(?:base_layer|original_module)(?=\.)")
_TRAINED = re.compile(r"\.modules_to_save(?:\.default)?(?=\.)")
_RENAMED = {  # in checkpoints, and in the modules of today's transformers
    r"^(?:(?:language_)?model\.)+": "",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"^embed_out\.": "lm_head.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
_GENERATES = re.compile(r"LMHeadModel|ForCausalLM|ForConditionalGeneration")


class LoraConfig(Record, extra="ignore"):
    """A layer's rank is read from its tensors, so `r` and `rank_pattern` are not needed."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    target_parameters: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Refuses an adapter that is more than a sum with the base's weights."""
        path = folder / ADAPTER_CONFIG
        values = read_settings(path)
        if (kind := values.get("peft_type")) != "LORA":
            raise _unmergeable(path, f"its peft_type is {kind!r}, and only 'LORA' is supported")
        for key, value in values.items():
            if value and _VARIANT.fullmatch(key) and not _MERGEABLE.fullmatch(key):
                raise _unmergeable(path, f"it sets {key}")
        if (start := str(values.get("init_lora_weights", True))).lower() not in _PLAIN_STARTS:
            raise _unmergeable(path, f"init_lora_weights is {start!r}, which may have changed the base's weights")
        return check(cls, values, origin=str(path), error=ModelError)

    def check_base(self, model: Mapping[str, Any]) -> None:
        """Only where its layout is known can a parameter that is no layer's weight be changed."""
        if self.target_parameters and (kind := str(model.get("model_type"))) not in LAYOUTS:
            raise ModelError(
                f"The adapter sets target_parameters, which can be merged into {' and '.join(LAYOUTS)}, not {kind}. "
                f"{_ADVICE}"
            )

    def target(self, module: str, stored: str) -> str:
        """What a factor of `module` changes. With both stacks of experts, PEFT wraps the wrapper of the first."""
        if not (self.target_parameters and module.endswith(".experts")):
            return module
        down = ".experts.base_layer." not in stored and any(x.endswith("down_proj") for x in self.target_parameters)
        return f"{module}.{'down_proj' if down else 'gate_up_proj'}"

    def scale(self, module: str, rank: int) -> float:
        if f"{module}.weight".endswith(tuple(self.target_parameters or ())):
            module += ".weight"
        overrides = (self.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in overrides if re.fullmatch(rf"(?:.*\.)?(?:{key.pattern})", module))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def trained_rows(self, module: str) -> list[int]:
        if isinstance(rows := self.trainable_token_indices, dict):
            return next((each for key, each in rows.items() if module.endswith(key)), [])
        return rows or []


def adapter_files(files: Collection[str]) -> list[str]:
    """The config and the weights of the adapter among these files, if there is one."""
    if ADAPTER_CONFIG not in files:
        return []
    return [ADAPTER_CONFIG, *[name for name in ADAPTER_WEIGHTS if name in files][:1]]


def plain_name(stored: str) -> str:
    """A tensor's name in an adapter, without what PEFT's wrappers add to it."""
    return _TRAINED.sub("", _FROZEN.sub("", stored.removeprefix("base_model.model.")))


class Merge:
    """`readers` are the base's tensors with the adapter's changes. `model` is the checkpoint's `config.json`."""

    def __init__(self, base: Readers, adapter: Readers, config: LoraConfig, model: Mapping[str, Any]) -> None:
        config.check_base(model)
        self.readers = dict(base)
        self._config, self._model = config, model
        self._names = _Names(base)
        self._table = next(filter(TOKEN_TABLE.fullmatch, sorted(base, key=len)), None)
        self._head = self._names.find("proj_out.weight" if model.get("model_type") == "whisper" else "lm_head.weight")
        self._tied = bool(self._table and model.get("tie_word_embeddings", self._head not in base))

        factors, rows, trained = defaultdict[str, Readers](dict), Readers(), Readers()
        for stored, read in adapter.items():
            name = plain_name(stored)
            if match := _FACTOR.fullmatch(name):
                factors[config.target(match[1], stored)][match[2]] = read
            elif name.endswith(_ROWS):
                rows[name.removesuffix(_ROWS)] = read
            elif "lora_" in name:
                raise ModelError(f"The adapter has {stored!r}, which is no part of LoRA or DoRA and cannot be merged.")
            else:  # a frozen tensor is saved when the vocabulary was resized
                (self.readers if _FROZEN.search(stored) else trained)[self._names.find(name)] = read
        self._untie({*trained, *(self._names.find(f"{module}.weight") for module in factors)})
        self.readers |= trained
        stacks = Stacks(base, model)
        for module, parts in factors.items():
            for matrix, its_parts in stacks.factors(module, parts).items():
                self._add_product(matrix, its_parts, functools.partial(config.scale, module))
        for module, read in rows.items():
            self._replace_rows(module, read)
        self._widen_experts(base)

    def _widen_experts(self, base: Readers) -> None:
        """A layer's experts run in one type, and those that were changed are in fp32."""
        layers = {name: name.partition(".experts.")[0] for name in self.readers if ".experts." in name}
        changed = {layer for name, layer in layers.items() if self.readers[name] is not base.get(name)}
        for name in (name for name, layer in layers.items() if layer in changed):
            self.readers[name] = functools.partial(_in_fp32, self.readers[name])

    def _untie(self, changed: Collection[str]) -> None:
        """Training changes one user of a shared table and not the others, so each gets a tensor of its own."""
        if self._table is None:
            return
        tables, saved_by = list(filter(TOKEN_TABLE.fullmatch, changed)), str(self._model.get("architectures"))
        if self._tied and tables and "ForMaskedLM" in saved_by:
            raise ModelError(f"The adapter changes {tables[0]!r}, which cannot be merged: the model's head shares it.")
        heads = (
            [self._head] if self._tied and (self._head in changed or (tables and _GENERATES.search(saved_by))) else []
        )
        for name in (*tables, *heads):
            self.readers.setdefault(name, self.readers[self._table])

    def _add_product(self, module: str, parts: Readers, scale: Callable[[int], float]) -> None:
        is_table = "lora_embedding_A" in parts
        down, up = (parts.get(f"lora_{'embedding_' * is_table}{letter}") for letter in "AB")
        if down is None or up is None:
            raise ModelError(f"The adapter has only {' and '.join(parts)} for {module!r}. Save it again.")
        # PEFT sets this flag for each layer and saves the last, so a GPT-2 adapter's may be wrong.
        flipped = is_table or self._config.fan_in_fan_out or self._model.get("model_type") == "gpt2"
        self._change(f"{module}.weight", _with_product, down, up, scale, flipped, parts.get("lora_magnitude_vector"))
        if bias := parts.get("lora_B.bias"):
            self._change(f"{module}.bias", _with_bias, bias, down, scale)

    def _replace_rows(self, module: str, rows: Reader) -> None:
        indices = self._config.trained_rows(module)
        self._change(f"{module}.weight", _with_rows, rows, indices)
        if self._tied and self._head in self.readers and TOKEN_TABLE.fullmatch(f"{module}.weight"):
            self._change(self._head, _with_rows, rows, indices)

    def _change(self, name: str, change: Callable[..., Array], *arguments: Any) -> None:
        if (stored := self._names.find(name)) not in self.readers:
            raise ModelError(f"The adapter changes {name!r}, which the base lacks. It was trained on another model.")
        self.readers[stored] = functools.partial(_changed, name, self.readers[stored], change, arguments)


class _Names:
    """A module's path depends on the class that held it, and so may differ at its start from the checkpoint's."""

    def __init__(self, stored: Iterable[str]) -> None:
        self._whole = {self._bare(name): name for name in stored}
        self._inner = defaultdict[str, list[str]](list)
        for bare, name in self._whole.items():
            self._inner[bare.partition(".")[2]].append(name)

    def find(self, name: str) -> str:
        """The checkpoint's name for a tensor. One that it lacks keeps the name given."""
        bare = self._bare(name)
        if found := self._whole.get(bare) or self._whole.get(bare.partition(".")[2]):
            return found
        return self._inner[bare][0] if len(self._inner[bare]) == 1 else name

    @staticmethod
    def _bare(name: str) -> str:
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        return name


def _in_fp32(read: Reader) -> Array:
    return read().astype(np.float32, copy=False)


def _changed(name: str, read: Reader, change: Callable[..., Array], arguments: tuple[Any, ...]) -> Array:
    weight = read().astype(np.float32)
    try:
        merged = change(weight, *arguments)
    except (ValueError, IndexError) as error:
        raise ModelError(
            f"The adapter does not fit {name!r}, which is {list(weight.shape)} in the base ({error}). "
            "It was trained on another model."
        ) from None
    if not np.isfinite(merged).all():
        raise ModelError(f"With the adapter, {name!r} holds numbers that are not finite. Its training diverged.")
    return merged


def _with_product(
    weight: Array, down: Reader, up: Reader, scale: Callable[[int], float], flipped: bool, magnitude: Reader | None
) -> Array:
    """`down` is [rank, in] and `up` [out, rank]. A `flipped` weight may be stored as [in, out]."""
    a, b = down().astype(np.float32), up().astype(np.float32)
    shape = (len(b), *a.shape[1:])  # a convolution's inputs have several axes
    rows = weight.T if flipped and weight.T.shape == shape else weight  # a view, through which `weight` changes
    if rows.shape != shape:
        raise ValueError(f"its product is {list(shape)}")
    product = b.reshape(len(b), -1) @ a.reshape(len(a), -1)
    product *= scale(len(a))
    rows += product.reshape(shape)
    if magnitude:  # DoRA
        lengths = np.linalg.norm(rows.reshape(len(rows), -1), axis=1)
        rows *= (magnitude().astype(np.float32).reshape(len(rows)) / lengths).reshape(-1, *[1] * (rows.ndim - 1))
    return weight


def _with_bias(bias: Array, added: Reader, down: Reader, scale: Callable[[int], float]) -> Array:
    bias += added().astype(np.float32).reshape(bias.shape) * scale(len(down()))
    return bias


def _with_rows(table: Array, rows: Reader, indices: list[int]) -> Array:
    table[indices] = rows().astype(np.float32).reshape(len(indices), -1)
    return table


def _unmergeable(path: Path, reason: str) -> ModelError:
    return ModelError(f"Cannot merge the adapter in {path.parent}: {reason}. {_ADVICE}")
