"""Reads the vocabulary files that checkpoints have in place of a tokenizer.json.

Each reader gives a `tokenizers` backend with no rules yet for splitting or framing a text.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.files import read_settings

Config = Mapping[str, Any]
Pieces = list[tuple[str, float]]

HIDDEN = " "
"""Put before a piece that may only be decoded. No text matches it then, since spaces have become "▁" by that time."""

_LANGUAGE = re.compile(">>.+<<")


def spelling(token: str | Config) -> str:
    """Configs give a token as a string, or as a mapping that also says how it is matched."""
    return token if isinstance(token, str) else str(token["content"])


def word_pieces(paths: Sequence[Path], config: Config) -> Any:
    from tokenizers import Tokenizer, models

    unknown = spelling(config["unk_token"] or "[UNK]")
    backend = Tokenizer(models.WordPiece.from_file(str(paths[0]), unk_token=unknown))
    if backend.token_to_id(unknown) is None:
        raise ValueError(f"it lacks {unknown}")
    return backend


def byte_pairs(paths: Sequence[Path], config: Config) -> Any:
    from tokenizers import Tokenizer, models

    return Tokenizer(models.BPE.from_file(*map(str, paths)))


def gpt2_pairs(paths: Sequence[Path], config: Config) -> Any:
    backend = byte_pairs(paths, config)
    backend.add_special_tokens(["<|endoftext|>"])
    return backend


def plain_pieces(paths: Sequence[Path], config: Config) -> Any:
    proto = _sentencepiece(paths[0], "UNIGRAM")
    return _unigram(proto, _pieces(proto), proto.trainer_spec.unk_id)


def t5_pieces(paths: Sequence[Path], config: Config) -> Any:
    """SentencePiece's own pieces, then the sentinel tokens in descending order."""
    from tokenizers import processors

    proto = _sentencepiece(paths[0], "UNIGRAM")
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(config.get("extra_ids", 100)))]
    backend = _unigram(proto, _pieces(proto) + _unscored(*sentinels), proto.trainer_spec.unk_id)
    backend.add_special_tokens(sentinels)
    end = proto.pieces[proto.trainer_spec.eos_id].piece
    backend.post_processor = processors.TemplateProcessing(
        ["$A", end], ["$A", end, "$B", end], special_tokens=[(end, proto.trainer_spec.eos_id)]
    )
    return backend


def xlm_roberta_pieces(paths: Sequence[Path], config: Config) -> Any:
    """fairseq's four markers take the place of SentencePiece's three, so every other id is one higher."""
    proto = _sentencepiece(paths[0], "UNIGRAM")
    *first, mask = _unscored(*(spelling(config[f"{name}_token"]) for name in ("bos", "pad", "eos", "unk", "mask")))
    return _unigram(proto, [*first, *_pieces(proto)[3:], mask], 3)


def camembert_pieces(paths: Sequence[Path], config: Config) -> Any:
    """fairseq's four markers come before all of SentencePiece's pieces, whose own <unk> is retired."""
    proto = _sentencepiece(paths[0], "UNIGRAM")
    pad, unknown, mask = (spelling(config[f"{name}_token"]) for name in ("pad", "unk", "mask"))
    first = [*_unscored("<s>NOTUSED", pad, "</s>NOTUSED", unknown), ("<unk>NOTUSED", -100.0)]
    return _unigram(proto, first + _pieces(proto)[1:] + _unscored(mask), 3)


def marian_pieces(paths: Sequence[Path], config: Config) -> Any:
    """source.spm splits a text, and vocab.json numbers the pieces of both languages."""
    if config.get("separate_vocabs"):
        raise ValueError("its two languages have separate vocabularies, which modelyard does not support")
    proto, ids = _sentencepiece(paths[0], "UNIGRAM"), read_settings(paths[2])
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)}
    languages = list(filter(_LANGUAGE.fullmatch, ids))
    markers = {*languages, *(spelling(config[f"{name}_token"]) for name in ("eos", "unk", "pad"))}
    lowest = min(scores.values())
    pieces = [(HIDDEN, lowest)] * (max(ids.values()) + 1)
    for piece, id in ids.items():
        # A character that only the target language has keeps its id in a source text.
        matched = piece in scores or piece in markers or len(piece) == 1
        pieces[id] = (piece if matched else HIDDEN + piece, scores.get(piece, lowest - 10))
    backend = _unigram(proto, pieces, ids[spelling(config["unk_token"])])
    backend.add_tokens(languages)
    return backend


def llama_pieces(paths: Sequence[Path], config: Config) -> Any:
    """The file lists no merges: any two pieces that spell a third are one, and the lower its id, the earlier."""
    from tokenizers import AddedToken, Tokenizer, models

    proto = _sentencepiece(paths[0], "BPE")
    ids = {piece.piece: id for id, piece in enumerate(proto.pieces)}
    halves = ((piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    backend = Tokenizer(models.BPE(ids, merges, fuse_unk=True, byte_fallback=True))
    backend.add_special_tokens(_markers(proto))
    backend.add_tokens([AddedToken(p.piece, normalized=False) for p in proto.pieces if p.type == p.USER_DEFINED])
    return backend


def _sentencepiece(path: Path, kind: str) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    if not (proto.pieces and proto.HasField("normalizer_spec")):  # the file's first part, and its last
        raise ValueError("it is incomplete")
    if proto.trainer_spec.model_type != getattr(proto.trainer_spec, kind):
        raise ValueError(f"it is not a {kind.lower()} model, so the folder needs a tokenizer.json")
    return proto


def _unigram(proto: Any, pieces: Pieces, unknown: int) -> Any:
    from tokenizers import Tokenizer, models, normalizers

    backend = Tokenizer(models.Unigram(pieces, unknown))
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    backend.add_special_tokens([marker for marker in _markers(proto) if backend.token_to_id(marker) is not None])
    return backend


def _pieces(proto: Any) -> Pieces:
    return [(piece.piece, piece.score) for piece in proto.pieces]


def _unscored(*tokens: str) -> Pieces:
    return [(token, 0.0) for token in tokens]


def _markers(proto: Any) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
