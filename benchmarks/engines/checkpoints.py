"""Checkpoints for the peers: downloaded, and converted once to each one's format."""

import os
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer


def download(model: str) -> Path:
    if Path(model).is_absolute():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]))


def load_tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(download(model) / "tokenizer.json"))


def converted(model: str, package: str, name: str, convert: Callable[[Path], object]) -> Path:
    """The file or folder that `convert(path)` writes, kept for each version of `package`."""
    path = Path(os.environ["MODELYARD_BENCH_CACHE"], "models", Path(model).name, f"{package}-{version(package)}", name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # an interrupted conversion is never used
            convert(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path
