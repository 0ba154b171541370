"""A checkpoint's tensors, read one at a time from safetensors or PyTorch files."""

import fnmatch
import functools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError, require, suggest
from modelyard.files import read_settings
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.hub.repository import Header, Tensor
from modelyard.models.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LoraConfig, Merge
from modelyard.models.stacked_experts import Readers as Readers
from modelyard.models.stacked_experts import Stacks

CONFIG_NAME = "config.json"

_FORMATS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_FLOATS = ("float32", "float16", "bfloat16")

Prefix = str | tuple[str, ...]


def without_prefix(name: str, prefix: Prefix) -> str:
    """Of several, the first that fits is taken off."""
    options = (prefix,) if isinstance(prefix, str) else prefix
    return name.removeprefix(next(filter(name.startswith, options), ""))


def weight_files(repository: Repository, prefix: str = "") -> list[str]:
    """The one set of weights to use: a single file, or an index and its shards."""
    for name in (prefix + name for name in _FORMATS):
        if name in repository.files:
            return [name]
        if (index := f"{name}.index.json") in repository.files:
            repository.fetch([index])
            match read_settings(repository.folder / index):
                case {"weight_map": dict(places)}:
                    shards = sorted({prefix + str(shard) for shard in places.values()})
                case _:
                    raise ModelError(f"{repository.folder / index} has no weight_map.")
            if missing := [shard for shard in shards if shard not in repository.files]:
                raise repository.listing_error or ModelError(
                    f"{repository.source} lacks {missing[0]}, which {index} lists."
                )
            return [index, *shards]
    raise repository.listing_error or ModelError(
        f"{repository.source} has no weights: it needs {prefix}{' or '.join(_FORMATS)}, whole or in shards."
    )


class Weights(Mapping[str, Array]):
    """Tensors by name, less `prefix`, which checkpoints have or lack by the class that saved them.

    An adapter that lies in the folder is merged into them.
    """

    def __init__(self, folder: Path, names: list[str], prefix: Prefix = "") -> None:
        self._folder = folder
        files = [folder / name for name in names if not name.endswith(".json")]
        self._readers = {
            without_prefix(key, prefix): read for key, read in final_tensors(self._open(files), folder).items()
        }
        self.unread = set(self._readers)

    def _open(self, files: list[Path]) -> Readers:
        return {name: read for path in files for name, read in open_tensors(path).items()}

    def check_all_read(self, architecture: str, unused: Collection[str]) -> None:
        """`unused` are patterns of tensors that are rightly left out."""
        if unread := sorted(name for name in self.unread if not any(fnmatch.fnmatch(name, each) for each in unused)):
            raise ModelError(
                f"{self._folder} has {len(unread)} tensor(s), such as {unread[0]!r}, that {architecture} has no "
                "place for. The checkpoint is of another kind, or does not match its config.json."
            )

    def __getitem__(self, name: str) -> Array:
        if name not in self._readers:
            near = suggest(name, self._readers)
            raise ModelError(
                f"The weights in {self._folder} lack {name!r}, which config.json calls for."
                + (f" {near}" if near.startswith("Did") else "")
            )
        self.unread.discard(name)
        try:
            array = self._readers[name]()
        except (TypeError, AttributeError) as error:  # a type that NumPy does not have
            raise ModelError(f"Cannot read {name!r} in {self._folder}: {error}") from error
        if array.dtype.name not in _FLOATS:
            raise ModelError(f"{name!r} in {self._folder} is {array.dtype}. Weights must be {', '.join(_FLOATS)}.")
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def final_tensors(readers: Readers, folder: Path) -> Readers:
    """With a matrix for each expert, and the folder's adapter merged."""
    model = read_settings(folder / CONFIG_NAME, optional=True)
    readers = Stacks(readers, model).unstacked()
    if not (folder / ADAPTER_CONFIG).exists():
        return readers
    config = LoraConfig.read(folder)
    path = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), folder / ADAPTER_WEIGHTS[0])
    if not (adapter := open_tensors(path)):
        raise ModelError(f"{path.resolve()} holds no tensors, so the adapter would change nothing. Save it again.")
    return Merge(readers, adapter, config, model).readers


def header_of(repository: Repository, name: str) -> Header:
    """A file's tensors. It is fetched only if there is no other way to know them."""
    if (header := repository.header(name)) is not None:
        return header
    repository.fetch([name])
    arrays = ((key, read()) for key, read in open_tensors(repository.folder / name).items())
    return {key: Tensor(array.shape, array.itemsize) for key, array in arrays}


def open_tensors(path: Path, section: str = "") -> Readers:
    """A PyTorch file's tensors are those under the key `section`, where it has that key."""
    return _safetensors(path) if path.suffix == ".safetensors" else _pytorch(path, section)


def _safetensors(path: Path) -> Readers:
    import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
    from safetensors import SafetensorError, safe_open

    try:
        file: Any = safe_open(path, framework="numpy", backend="pread")  # mapped, all of it would stay resident
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or incomplete ({error}). Download or save it again.") from error
    return {name: functools.partial(file.get_tensor, name) for name in file.offset_keys()}


def _pytorch(path: Path, section: str) -> Readers:
    import zipfile

    import ml_dtypes

    torch = require("torch", extra="torch", purpose=f"Reading {path.name}")
    try:
        state = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
        state = dict(state.get(section, state))
    except Exception as error:
        raise ModelError(
            f"{path} is damaged, or holds more than weights. modelyard never runs the code in a pickle."
        ) from error
    if not all(isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in state.items()):
        raise ModelError(f"{path} is not a mapping of names to tensors. Save the model's state_dict alone.")

    def read(tensor: Any) -> Array:
        tensor = tensor.detach()
        half = tensor.dtype == torch.bfloat16
        array: Array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if half else tensor.numpy()
        return array

    return {name: functools.partial(read, tensor) for name, tensor in state.items()}
