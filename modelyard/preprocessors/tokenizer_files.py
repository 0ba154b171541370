"""Loads a `tokenizers` backend from whichever files a checkpoint has."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError
from modelyard.hub import Repository

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def _whole(folder: Path, config: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def _byte_level_bpe(folder: Path, config: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    if not config.get("tokenizer_class", "GPT2").startswith("GPT2"):  # others split words by rules that no file holds
        raise ValueError(f"{config['tokenizer_class']} needs a tokenizer.json")
    backend = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return backend


# In order of preference.
_LAYOUTS: dict[tuple[str, ...], Callable[[Path, Mapping[str, Any]], Any]] = {
    ("tokenizer.json",): _whole,
    ("vocab.json", "merges.txt"): _byte_level_bpe,
}


def tokenizer_files(repository: Repository) -> list[str]:
    return [*_SETTINGS, *next((names for names in _LAYOUTS if repository.files.issuperset(names)), ())]


def load_backend(folder: Path, config: Mapping[str, Any], named_tokens: Sequence[str]) -> Any:
    from tokenizers import AddedToken

    names = next((names for names in _LAYOUTS if all((folder / name).exists() for name in names)), None)
    if names is None:
        raise ModelError(
            f"{folder} has no tokenizer that modelyard reads: {', or '.join(map(' and '.join, _LAYOUTS))}. "
            "transformers writes the first with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    try:
        backend = _LAYOUTS[names](folder, config)
        # tokenizer_config.json may add tokens, and may call some special, that the main file does not.
        present = backend.get_added_tokens_decoder()
        listed = {int(id): token for id, token in config.get("added_tokens_decoder", {}).items()}
        backend.add_tokens([AddedToken(**listed[id]) for id in sorted(listed.keys() - present.keys())])
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"Cannot read {folder / names[0]}: {error}") from error
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens([t for t in named_tokens if t not in special and backend.token_to_id(t) is not None])
    backend.no_padding()
    backend.no_truncation()
    return backend
