"""A Whisper checkpoint as whisper.cpp's model file: a header, the mel filters, the vocabulary, then the tensors."""

import json
import re
import struct
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from safetensors.numpy import load_file
from transformers import WhisperFeatureExtractor

_MAGIC = 0x67676D6C
_FILE_TYPES = {"F16": 1, "Q8_0": 2007}  # the thousands are the version of the quantised layout
_SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins"),
)
_RENAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"final_layer_norm": "mlp_ln",
    r"_layer_norm": "_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
}


def write_ggml(checkpoint: Path, path: Path, precision: str) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    filters = WhisperFeatureExtractor.from_pretrained(checkpoint).mel_filters.T.astype(np.float32)
    tokens = _text_tokens(checkpoint)
    with path.open("wb") as file:
        file.write(_integers(_MAGIC, *(config[size] for size in _SIZES), _FILE_TYPES[precision]))
        file.write(_integers(*filters.shape) + filters.tobytes())
        file.write(_integers(len(tokens)) + b"".join(_integers(len(token)) + token for token in tokens))
        for name, weight in load_file(checkpoint / "model.safetensors").items():
            if name.startswith("model."):  # the head is the embedding
                file.write(_tensor(name, weight, Type[precision]))


def _text_tokens(checkpoint: Path) -> list[bytes]:
    """In vocab.json a visible byte stands for itself, and the others take the characters from 256 on, in order."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)).difference(visible))
    spelled = {chr(byte): byte for byte in visible} | {chr(code): byte for code, byte in enumerate(hidden, 256)}
    ids = json.loads((checkpoint / "vocab.json").read_text("utf-8"))
    return [bytes(map(spelled.get, token)) for token in sorted(ids, key=ids.get)[: ids["<|endoftext|>"]]]


def _tensor(name: str, weight: np.ndarray, matrices: Type) -> bytes:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    kind = Type.F32 if "positional" in name else {1: Type.F32, 2: matrices, 3: Type.F16}[weight.ndim]
    shape = (len(weight), 1) if re.search(r"conv\d\.bias", name) else weight.shape
    header = _integers(len(shape), len(name), kind, *reversed(shape))
    return header + name.encode() + quants.quantize(weight.astype(np.float32), kind).tobytes()


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)
