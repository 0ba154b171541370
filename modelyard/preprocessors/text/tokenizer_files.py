"""Loads a `tokenizers` backend from whichever files a checkpoint has."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError
from modelyard.files import read_settings
from modelyard.hub import Repository
from modelyard.preprocessors.text.tokenizer_families import FAMILIES, Family, family_called, family_name
from modelyard.preprocessors.text.tokenizer_rules import continue_word_pieces
from modelyard.preprocessors.text.vocabularies import Config, spelling

_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_WHOLE = "tokenizer.json"
_LAYOUTS = tuple(dict.fromkeys(family.files for family in FAMILIES))
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")
_ADVICE = "Copy the tokenizer's files into the folder from the checkpoint that this model was trained from."


def tokenizer_files(repository: Repository) -> list[str]:
    if _WHOLE in repository.files:
        return [*_SETTINGS, _WHOLE]
    return [*_SETTINGS, *(name for names in _LAYOUTS if repository.files.issuperset(names) for name in names)]


def default_settings(folder: Path, config: Config) -> Config:
    """What the tokenizer's class supplies in transformers, where `config` is silent."""
    family = _family(folder, config)
    return family.defaults if family else {}


def load_backend(folder: Path, config: Config, named_tokens: Sequence[str]) -> Any:
    """`config` includes the `default_settings`."""
    from tokenizers import Tokenizer

    model, family = _model_config(folder), _family(folder, config)
    whole = (folder / _WHOLE).exists()
    if not (whole or (family and _has(folder, family.files))):
        raise _unreadable(folder, config, family)
    source = folder / (family.files[0] if family and not whole else _WHOLE)
    try:
        if family and not whole:
            backend = family.read([folder / name for name in family.files], config)
        else:
            backend = Tokenizer.from_file(str(source))
            family = family if family and _is_imposed(family, backend, model) else None
        _add_tokens(backend, folder, config, named_tokens, family)
        if family:
            family.rules(backend, config)
        if model.get("model_type") == "gpt3":
            continue_word_pieces(backend)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"Cannot read {source}: {error}") from error
    _refuse_empty(backend, source)
    backend.no_padding()
    backend.no_truncation()
    return backend


def _model_config(folder: Path) -> Config:
    return read_settings(folder / "config.json", optional=True)


def _has(folder: Path, names: Sequence[str]) -> bool:
    return all((folder / name).exists() for name in names)


def _family(folder: Path, config: Config) -> Family | None:
    name = family_name(_model_config(folder), config)
    if name or (folder / _WHOLE).exists():
        return family_called(name)
    return next((family for family in FAMILIES if _has(folder, family.files)), None)


def _is_imposed(family: Family, backend: Any, model: Config) -> bool:
    lent = family_called(model.get("model_type")) is not family
    return type(backend.model).__name__ == family.imposed_on and (family.imposed_when_lent or not lent)


def _unreadable(folder: Path, config: Config, family: Family | None) -> ModelError:
    name = family_name(_model_config(folder), config)
    present = next((names for names in _LAYOUTS if _has(folder, names)), None)
    if present and not family:  # it splits words by rules that no file states
        return ModelError(
            f"Cannot read {folder / present[0]}: {name} needs a {_WHOLE}. For most classes, transformers writes one "
            "with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    wanted = ", or ".join(" with ".join(names) for names in [(_WHOLE,), *([family.files] if family else _LAYOUTS)])
    return ModelError(f"{folder} has no tokenizer that modelyard reads: {wanted}. {_ADVICE}")


def _refuse_empty(backend: Any, source: Path) -> None:
    """From a folder with no vocabulary, transformers makes a tokenizer of special tokens and at most a space."""
    size = backend.get_vocab_size()
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    ordinary = (id for id in range(size) if backend.id_to_token(id) not in special)
    if len(list(itertools.islice(ordinary, 2))) < 2:
        raise ModelError(
            f"{source} cannot be the model's tokenizer: it has {size} tokens and no words, so all texts would look "
            f"alike. transformers saves such a file from a folder that has no vocabulary. Delete it. {_ADVICE}"
        )


def _add_tokens(backend: Any, folder: Path, config: Config, named_tokens: Sequence[str], family: Family | None) -> None:
    """The files beside the main one may add tokens that it lacks, and may call some special."""
    from tokenizers import AddedToken

    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    further = list(map(spelling, extra.values() if isinstance(extra, dict) else extra))
    stated = {int(id): token for id, token in config.get("added_tokens_decoder", {}).items()}
    listed = stated or {
        id: {"content": content, "special": content in (*named_tokens, *further)}
        for content, id in read_settings(folder / "added_tokens.json", optional=True).items()
    }
    present = backend.get_added_tokens_decoder()
    restated = stated.keys() if family and family.completes else set()
    backend.add_tokens([AddedToken(**listed[id]) for id in sorted(listed.keys() - present.keys() | restated)])
    if family and family.completes:
        settled = {token["content"] for token in listed.values()}
        if (folder / _WHOLE).exists():
            settled.update(token.content for token in present.values())
        backend.add_special_tokens([t for t in _named_tokens(folder, config, family) if t.content not in settled])
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    known = [token for token in named_tokens if backend.token_to_id(token) is not None]
    backend.add_special_tokens([token for token in known + further if token not in special])


def _named_tokens(folder: Path, config: Config, family: Family) -> list[Any]:
    """Each with the way that it is matched, on which special_tokens_map.json has the last word."""
    from tokenizers import AddedToken

    mapped = read_settings(folder / "special_tokens_map.json", optional=True)
    tokens = []
    for name in family.defaults:
        if name.endswith("_token") and (token := config[name]):
            if mapped.get(name) and spelling(mapped[name]) == spelling(token):
                token = mapped[name]
            if isinstance(token, str):
                token = {"content": token, "lstrip": family.spaced_mask and name == "mask_token"}
            matching = {key: token[key] for key in _MATCHING if key in token}
            tokens.append(AddedToken(token["content"], special=True, **matching))
    return tokens
