"""Estimates the memory that a model's weights take, from its tensors' names and shapes alone."""

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from modelyard.config import Precision
from modelyard.hub import Repository
from modelyard.hub.repository import Header, Tensor
from modelyard.models.lora import TOKEN_TABLE
from modelyard.models.protocols import Encoder, Generator, MaskFiller
from modelyard.models.weights import without_prefix

# Nearly every checkpoint names these parts alike, so no architecture has to be asked.
_HEAD = re.compile(r"(?:.*\.)?(?:lm_head|proj_out|embed_out)\.weight")
_SENSITIVE = re.compile(r"\.(?:[qkv]_proj|qkv_proj|in_proj_qkv|c_attn|query_key_value)\.")  # in a decoder-only model
_ENCODER = re.compile(r"(?:^|\.)encoder\.|\.(?:encoder_attn|EncDecAttention)\.[kv]")  # with the keys made from it

_INT8, _INT4 = 1.02, 0.57  # bytes for a weight, with its share of the scales


def read_tensors(repository: Repository, names: Iterable[str], config: Mapping[str, Any]) -> Header:
    """A file whose header cannot be read by itself, such as PyTorch's, counts as one matrix of the config's type."""
    width = 2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4
    tensors: Header = {}
    for name in names:
        if not name.endswith(".json"):
            tensors |= repository.header(name) or {name: Tensor((repository.size(name) // width, 1), width)}
    return tensors


def used_tensors(cls: Any, tensors: Header) -> Header:
    """Without those that its graphs leave out, such as stored masks or a vision tower."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not any(fnmatch.fnmatch(without_prefix(name, cls.weights_prefix), each) for each in cls.unused_weights)
    }


def count_parameters(tensors: Header) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors.values())


def torch_footprint(tensors: Header) -> dict[str, int]:
    count = count_parameters(tensors)
    return {"fp32": 4 * count, "fp16": 2 * count}


def graph_footprint(cls: Any, tensors: Header, *, native: bool) -> dict[str, int]:
    """In bytes, for each precision. A table of tokens is mapped from disk, and counts only as a tied head."""
    tables = [tensor for name, tensor in tensors.items() if TOKEN_TABLE.fullmatch(name)]
    read = {name: tensor for name, tensor in used_tensors(cls, tensors).items() if not TOKEN_TABLE.fullmatch(name)}
    if tables and issubclass(cls, Generator | MaskFiller) and not any(map(_HEAD.fullmatch, read)):
        read["lm_head.weight"] = tables[0]
    two_stacks = any(map(_ENCODER.search, read))

    def width(name: str, tensor: Tensor, precision: Precision) -> float:
        if len(tensor.shape) not in (2, 3):  # norms, biases and convolutions over images
            return 4
        if precision in ("fp32", "fp16"):
            return (
                2 if precision == "fp16" else tensor.width if native else 4
            )  # the native kernels read 16 bits exactly
        keeps_8_bits = issubclass(cls, Encoder) or _HEAD.fullmatch(name)
        keeps_8_bits = keeps_8_bits or (_ENCODER if two_stacks else _SENSITIVE).search(name)
        return _INT8 if precision == "int8" or keeps_8_bits else _INT4

    return {
        precision: round(sum(math.prod(each.shape) * width(name, each, precision) for name, each in read.items()))
        for precision in get_args(Precision)
    }
