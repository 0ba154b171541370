"""Loads a `tokenizers` backend from whichever files a checkpoint has."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError
from modelyard.hub import Repository

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def _whole(folder: Path, config: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer

    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if config.get("tokenizer_class", "").removesuffix("Fast") in ("T5Tokenizer", "MT5Tokenizer"):
        _split_like_sentencepiece(backend)  # as transformers does: older files keep trailing spaces as tokens
    return backend


def _unigram(folder: Path, config: Mapping[str, Any]) -> Any:
    """T5's layout: SentencePiece's own pieces, then the sentinel tokens in descending order."""
    from sentencepiece import sentencepiece_model_pb2
    from tokenizers import Tokenizer, models, normalizers, processors

    proto = sentencepiece_model_pb2.ModelProto.FromString((folder / "spiece.model").read_bytes())
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM or not proto.pieces:
        raise ValueError("it is not a unigram model, so the folder needs a tokenizer.json")
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(config.get("extra_ids", 100)))]
    pieces = [(piece.piece, piece.score) for piece in proto.pieces] + [(token, 0.0) for token in sentinels]
    backend = Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id))
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    _split_like_sentencepiece(backend)
    markers = [piece.piece for piece in proto.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    backend.add_special_tokens(markers + sentinels)
    end = proto.trainer_spec.eos_id
    backend.post_processor = processors.TemplateProcessing(
        ["$A", pieces[end][0]], special_tokens=[(pieces[end][0], end)]
    )
    return backend


def _split_like_sentencepiece(backend: Any) -> None:
    from tokenizers import decoders, pre_tokenizers

    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()


def _word_piece(folder: Path, config: Mapping[str, Any]) -> Any:
    from tokenizers import BertWordPieceTokenizer, Tokenizer

    if not config.get("tokenizer_class", "BertTokenizer").startswith("BertTokenizer"):
        raise ValueError(f"{config['tokenizer_class']} needs a tokenizer.json")
    bert = BertWordPieceTokenizer(
        str(folder / "vocab.txt"),
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    return Tokenizer.from_str(bert.to_str())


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
    ("spiece.model",): _unigram,
    ("vocab.txt",): _word_piece,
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
