"""ModelScope's GPT-3, which is GPT-2 under other names: its settings and its tensors are translated here."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from modelyard.config.folder import FILE_NAME
from modelyard.errors import ModelError
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.models.architectures.gpt2 import GPT2, GPT2Settings
from modelyard.models.backends.ranks import SplitModel
from modelyard.models.source import megatron_section
from modelyard.models.weights import Readers, Weights, open_tensors
from modelyard.registry import MODELS
from modelyard.tasks import Tasks

_SHARD = "model/mp_rank_{:02}_model_states.pt"
_TENSOR = re.compile(
    r"(?:model\.)?language_model\.(?:embedding\.|encoder\.|transformer\.)?"
    r"(?:layers\.(?P<layer>\d+)\.)?(?:self_attention\.|attention\.|mlp\.)?(?P<part>\w+)\.(?P<kind>weight|bias)"
)

# Each part's name in GPT-2, and the axis of its weight, [out, in], along which Megatron splits it.
_PARTS: dict[str, tuple[str, int | None]] = {
    "word_embeddings": ("wte", 0),
    "position_embeddings": ("wpe", None),
    "input_layernorm": ("ln_1", None),
    "query_key_value": ("attn.c_attn", 0),
    "dense": ("attn.c_proj", 1),
    "post_attention_layernorm": ("ln_2", None),
    "dense_h_to_4h": ("mlp.c_fc", 0),
    "dense_4h_to_h": ("mlp.c_proj", 1),
    "final_layernorm": ("ln_f", None),
}


class GPT3Settings(GPT2Settings):
    n_positions: PositiveInt = Field(2048, validation_alias="max_position_embeddings")
    layer_norm_epsilon: float = Field(1e-12, validation_alias="layernorm_epsilon")
    vocab_size: PositiveInt | None = None
    apply_residual_connection_post_layernorm: Literal[False] = False


@MODELS.register_module(Tasks.text_generation, module_name="gpt3")
class GPT3(GPT2):
    Settings = GPT3Settings

    @classmethod
    def read_config(cls, repository: Repository) -> dict[str, Any]:
        config = super().read_config(repository)
        fused = _SHARD.format(0) in repository.files and config.get("bias_gelu_fusion", True)
        return {
            **config,
            "activation_function": "gelu_new" if fused else "gelu",  # ModelScope's classes never read `hidden_act`
            "tie_word_embeddings": True,
            "eos_token_id": config.get("eod_id", 1),
            "max_new_tokens": config.get("tokens_to_generate"),
        }

    @classmethod
    def weight_files(cls, repository: Repository) -> list[str]:
        found = sum(bool(re.fullmatch(_SHARD.replace("{:02}", r"\d+"), name)) for name in repository.files)
        if not found:
            return super().weight_files(repository)
        stated = megatron_section(repository).get("checkpoint_tensor_model_parallel_size")
        shards = [_SHARD.format(rank) for rank in range(found)]
        if not repository.files.issuperset(shards) or stated not in (None, found):
            raise ModelError(
                f"{repository.source} has {found} shard(s) in model/. They must be numbered from 00, and be as many "
                f"as checkpoint_tensor_model_parallel_size in {FILE_NAME}, which is {stated or 'not set'}."
            )
        return shards

    @classmethod
    def open_weights(cls, repository: Repository, settings: GPT3Settings) -> Weights:
        return _Translated(repository.folder, cls.weight_files(repository), settings)


@MODELS.register_module(Tasks.text_generation, module_name="gpt3-split")
class SplitGPT3(SplitModel):
    architecture = GPT3


class _Translated(Weights):
    """Whole tensors, in GPT-2's layout. Shards are joined a tensor at a time, so any number of ranks can split them."""

    def __init__(self, folder: Path, names: list[str], settings: GPT3Settings) -> None:
        self._settings = settings
        self._megatron = names[0] == _SHARD.format(0)
        super().__init__(folder, names)

    def _open(self, files: list[Path]) -> Readers:
        opened = [open_tensors(path, "module" if self._megatron else "state_dict") for path in files]
        shards = opened if self._megatron else [{name: read for each in opened for name, read in each.items()}]
        readers: Readers = {}
        whole = functools.partial(_whole, self._settings, self._megatron)
        for path, shard in zip(files, shards, strict=False):
            if odd := sorted(shard.keys() ^ shards[0].keys()):
                raise ModelError(
                    f"Only one of {path} and {files[0].name} has {odd[0]!r}. They are of different models."
                )
        for stored, read in shards[0].items():
            if (match := _TENSOR.fullmatch(stored)) and match["part"] in _PARTS:
                name, axis = _PARTS[match["part"]]
                name = f"h.{match['layer']}.{name}" if match["layer"] else name
                pieces = [shard[stored] for shard in shards]
                readers[f"{name}.{match['kind']}"] = functools.partial(whole, stored, name, axis, pieces)
            else:
                readers[stored] = read  # to be reported as having no place
        return readers


def _whole(
    s: GPT3Settings, megatron: bool, stored: str, name: str, axis: int | None, readers: Sequence[Callable[[], Array]]
) -> Array:
    """Not a method: the cycle would keep every shard in memory after the weights were dropped."""
    pieces = [read() for read in readers]
    try:
        whole = pieces[0]
        if len(pieces) > 1 and axis is not None and axis < whole.ndim:
            whole = np.concatenate(pieces, axis)
        if name == "wte":  # Megatron may pad the vocabulary, so that it divides
            return whole[: s.vocab_size].reshape(s.vocab_size or -1, s.n_embd)
        if name.endswith("c_attn") and megatron:  # rows go by [head, 3, size], and GPT-2's by [3, head, size]
            by_head = whole.reshape(s.n_head, 3, s.n_embd // s.n_head, *whole.shape[1:])
            whole = by_head.swapaxes(0, 1).reshape(whole.shape)
    except ValueError:
        shapes = " and ".join(str(list(piece.shape)) for piece in pieces)
        raise ModelError(f"{stored} is {shapes}, which does not match config.json. Is a shard missing?") from None
    return whole if axis is None else whole.T
