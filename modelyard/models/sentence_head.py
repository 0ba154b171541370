"""A sentence-transformers folder's settings, and its steps from token vectors to one vector."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, field_validator, model_validator

from modelyard.config import Record, check
from modelyard.errors import ModelError
from modelyard.files import read_json, read_settings
from modelyard.graphs.graph import Array
from modelyard.hub import LocalFolder, Repository
from modelyard.models.weights import Weights, weight_files

_MODULES = "modules.json"
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
# What sentence-transformers hands on to transformers, where it can change any part of the result.
_OVERRIDES = ("config_args", "model_args", "tokenizer_args", "processing_kwargs", "query_expansion")

# Each takes the pooled tokens' vectors and their places, counted from 1. Older folders switch them on in this order.
_POOLINGS: dict[str, tuple[str, Callable[[Array, Array], Any]]] = {
    "cls": ("cls_token", lambda x, places: x[0]),
    "max": ("max_tokens", lambda x, places: x.max(axis=0)),
    "mean": ("mean_tokens", lambda x, places: x.mean(axis=0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, places: x.sum(axis=0) / len(x) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda x, places: places @ x / places.sum()),
    "lasttoken": ("lasttoken", lambda x, places: x[-1]),
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.Tanh": np.tanh,
    "torch.nn.modules.activation.ReLU": lambda x: np.maximum(x, 0),
}


class SentenceSettings(Record, extra="ignore"):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = Field({}, validate_default=True)
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    module_output_name: Literal["token_embeddings"] = "token_embeddings"

    @model_validator(mode="before")
    @classmethod
    def _no_overrides(cls, config: dict[str, Any]) -> dict[str, Any]:
        if stated := [key for key in _OVERRIDES if config.get(key)]:
            raise ValueError(f"it sets {stated[0]}, which modelyard does not apply")
        if isinstance(kinds := config.get("modality_config"), dict) and "message" in kinds:
            raise ValueError("its modality_config puts each text into a chat template, which modelyard does not do")
        return config

    @field_validator("prompts")
    @classmethod
    def _with_usual_names(cls, prompts: dict[str, str | None]) -> dict[str, str | None]:
        return {"query": None, "document": None, **prompts}

    @model_validator(mode="after")
    def _default_is_listed(self) -> Self:
        if self.default_prompt_name not in (None, *self.prompts):
            raise ValueError(f"default_prompt_name is {self.default_prompt_name!r}, which is not among the prompts")
        return self


class _Pooling(Record, extra="ignore"):
    pooling_mode: list[Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]] = ["mean"]
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _list_modes(cls, config: dict[str, Any]) -> dict[str, Any]:
        switched_on = [mode for mode, (switch, _) in _POOLINGS.items() if config.get(f"pooling_mode_{switch}")]
        modes = config.get("pooling_mode") or switched_on or "mean"
        return {**config, "pooling_mode": [modes] if isinstance(modes, str) else modes}


class _Step(Record, extra="ignore"):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_Step):
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: Literal[False] = False


class SentenceHead:
    """A folder with no `modules.json` gets the mean, or a decoder's last token, as in sentence-transformers."""

    def __init__(self, folder: Path, config: Mapping[str, Any] = {}) -> None:
        modules = _modules(folder)
        self.configured = bool(modules)
        values = {k: v for name in _SETTINGS for k, v in read_settings(folder / name, optional=True).items()}
        self.settings = check(SentenceSettings, values, origin=f"{folder} is not supported", error=ModelError)

        saved_by = str(next(iter(config.get("architectures") or ()), ""))
        causal = saved_by.endswith("ForCausalLM") and config.get("is_causal", True)
        self._pooling = _Pooling(pooling_mode=["lasttoken" if causal else "mean"])
        self._steps: list[Callable[[Array], Array]] = []
        if modules and (modules[0] != ("Transformer", "") or [kind for kind, _ in modules[1:2]] != ["Pooling"]):
            raise ModelError(f"{folder / _MODULES} must begin with a Transformer in the folder itself, and a Pooling.")
        for place, (kind, path) in enumerate(modules[1:]):
            if place == 0:
                self._pooling = _read(_Pooling, folder / path)
            elif kind == "Dense":
                self._steps.append(_dense(folder / path))
            elif kind == "Normalize":
                _read(_Step, folder / path, optional=True)
                self._steps.append(normalize)
            else:
                raise ModelError(
                    f"{folder / _MODULES} lists a {kind} step. Only Dense and Normalize may follow pooling."
                )

    def __call__(self, hidden_states: Array, prompt_tokens: int) -> Array:
        """[tokens, hidden], of which the first `prompt_tokens` belong to the prompt, to a vector."""
        skipped = 0 if self._pooling.include_prompt else min(prompt_tokens, len(hidden_states) - 1)
        places = np.arange(skipped + 1, len(hidden_states) + 1, dtype=np.float32)
        vector = np.concatenate(
            [_POOLINGS[mode][1](hidden_states[skipped:], places) for mode in self._pooling.pooling_mode]
        )
        for step in self._steps:
            vector = step(vector)
        return vector


def normalize(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def sentence_files(repository: Repository) -> list[str]:
    repository.fetch([_MODULES])
    names = [_MODULES, *_SETTINGS]
    for kind, path in _modules(repository.folder)[1:]:
        names += [f"{path}/config.json", *(weight_files(repository, f"{path}/") if kind == "Dense" else ())]
    return names


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and subfolder. Classes move between versions, so only their last name counts."""
    path = folder / _MODULES
    try:
        listed = [(module["type"], module["path"]) for module in read_json(path)] if path.exists() else []
        modules = [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, sub)
            for kind, sub in listed
        ]
        if all(Path(sub).name == sub != ".." for _, sub in modules):
            return modules
    except (TypeError, KeyError, AttributeError):
        pass
    raise ModelError(f"{path} should list modules, each with a type and the name of a subfolder.")


def _read(record: type[Any], folder: Path, *, optional: bool = False) -> Any:
    path = folder / "config.json"
    return check(record, read_settings(path, optional=optional), origin=f"{path} is not supported", error=ModelError)


def _dense(folder: Path) -> Callable[[Array], Array]:
    settings = _read(_Dense, folder)
    activation = _ACTIVATIONS.get(settings.activation_function)
    if activation is None:
        raise ModelError(f"{folder} uses {settings.activation_function}. Supported are {', '.join(_ACTIVATIONS)}.")
    weights = Weights(folder, weight_files(LocalFolder(folder)))
    matrix = weights["linear.weight"].astype(np.float32)
    bias = weights["linear.bias"].astype(np.float32) if settings.bias else 0

    def step(vector: Array) -> Array:
        if matrix.shape[1:] != vector.shape:
            raise ModelError(f"{folder} takes {matrix.shape[-1]} features, and the step before gives {len(vector)}.")
        # Not `@`: that wakes BLAS's threads, which then spin against the encoder's.
        return activation(np.einsum("oi,i->o", matrix, vector) + bias)

    return step
