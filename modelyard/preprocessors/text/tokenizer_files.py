"""Loads a `tokenizers` backend from whichever files a checkpoint has."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError
from modelyard.files import read_settings
from modelyard.hub import Repository

_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)

# Families of tokenizers whose rules are known here, by class and by the model types that default to them.
_FAMILIES = {
    **dict.fromkeys(["T5Tokenizer", "MT5Tokenizer", "mt5"], "t5"),
    **dict.fromkeys(["GPT2Tokenizer", "WhisperTokenizer", "whisper"], "gpt2"),
    "BertTokenizer": "bert",
}

_CHINESE = "[\u3000-\u303f\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0002ffff]"  # with its punctuation


def _family(folder: Path, config: Mapping[str, Any]) -> str | None:
    """As AutoTokenizer chooses: by the class that either config names, or else by the model's type."""
    model = read_settings(folder / "config.json", optional=True)
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    return name and _FAMILIES.get(name.removesuffix("Fast"), name)


def _require_family(family: str, folder: Path, config: Mapping[str, Any]) -> None:
    if (found := _family(folder, config)) not in (None, family, "gpt3"):  # others split words by unwritten rules
        raise ValueError(f"{found} needs a tokenizer.json")


def _whole(folder: Path, config: Mapping[str, Any]) -> Any:
    """transformers imposes a family's rules on the file, so the same is done here."""
    from tokenizers import Tokenizer, normalizers

    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    family = _family(folder, config)
    if family == "t5":
        _split_like_sentencepiece(backend)  # older files keep trailing spaces as tokens
    elif family == "bert":
        backend.normalizer = normalizers.BertNormalizer(**_bert_rules(config))
    return backend


def _unigram(folder: Path, config: Mapping[str, Any]) -> Any:
    """T5's layout: SentencePiece's own pieces, then the sentinel tokens in descending order."""
    from sentencepiece import sentencepiece_model_pb2
    from tokenizers import Tokenizer, models, normalizers, processors

    _require_family("t5", folder, config)
    proto = sentencepiece_model_pb2.ModelProto.FromString((folder / "spiece.model").read_bytes())
    if not (proto.pieces and proto.HasField("normalizer_spec")):  # the file's first part, and its last
        raise ValueError("it is incomplete")
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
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

    _require_family("bert", folder, config)
    return Tokenizer.from_str(BertWordPieceTokenizer(str(folder / "vocab.txt"), **_bert_rules(config)).to_str())


def _bert_rules(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "lowercase": config.get("do_lower_case", True),
        "strip_accents": config.get("strip_accents"),
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
    }


def _continue_word_pieces(backend: Any) -> None:
    """Small GPT-3 checkpoints generate with BERT's tokenizer: no [SEP] closes a prompt, and Chinese has no spaces."""
    from tokenizers import Regex, decoders, models, processors

    if isinstance(backend.model, models.WordPiece):
        start = ("[CLS]", backend.token_to_id("[CLS]"))
        backend.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[start])
        between = Regex(f"(?<={_CHINESE}) (?={_CHINESE})")
        backend.decoder = decoders.Sequence([decoders.WordPiece(), decoders.Fuse(), decoders.Replace(between, "")])


def _byte_level_bpe(folder: Path, config: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    _require_family("gpt2", folder, config)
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
    names = next((names for names in _LAYOUTS if all((folder / name).exists() for name in names)), None)
    if names is None:
        raise ModelError(
            f"{folder} has no tokenizer that modelyard reads: {', or '.join(map(' and '.join, _LAYOUTS))}. "
            "transformers writes the first with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    try:
        backend = _LAYOUTS[names](folder, config)
        _add_tokens(backend, folder, config, named_tokens)
        if read_settings(folder / "config.json", optional=True).get("model_type") == "gpt3":
            _continue_word_pieces(backend)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"Cannot read {folder / names[0]}: {error}") from error
    backend.no_padding()
    backend.no_truncation()
    return backend


def _add_tokens(backend: Any, folder: Path, config: Mapping[str, Any], named_tokens: Sequence[str]) -> None:
    """The files beside the main one may add tokens that it lacks, and may call some special."""
    from tokenizers import AddedToken

    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    further = [
        t["content"] if isinstance(t, dict) else t for t in (extra.values() if isinstance(extra, dict) else extra)
    ]
    listed = {int(id): token for id, token in config.get("added_tokens_decoder", {}).items()} or {
        id: {"content": content, "special": content in (*named_tokens, *further)}
        for content, id in read_settings(folder / "added_tokens.json", optional=True).items()
    }
    present = backend.get_added_tokens_decoder()
    backend.add_tokens([AddedToken(**listed[id]) for id in sorted(listed.keys() - present.keys())])
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    known = [token for token in named_tokens if backend.token_to_id(token) is not None]
    backend.add_special_tokens([token for token in known + further if token not in special])
