"""Tiny vocabularies in the files of each family of tokenizers. Each has fewer than 384 tokens."""

from tests.checkpoints import CORPUS
from tests.encoder_checkpoints import save_word_pieces, sentencepiece_model, write_json

FAIRSEQ = {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1}


def save_mpnet_words(folder):
    save_word_pieces(folder)
    words = (folder / "vocab.txt").read_text("utf-8")
    (folder / "vocab.txt").write_text(f"<s>\n<pad>\n</s>\n<unk>\n{words}\n<mask>\n", "utf-8")


def save_byte_pairs(folder):
    from tokenizers import ByteLevelBPETokenizer

    trained = ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator(CORPUS, vocab_size=340, min_frequency=1, special_tokens=specials, show_progress=False)
    trained.save_model(str(folder))


def save_fairseq_pieces(folder):
    (folder / "sentencepiece.bpe.model").write_bytes(sentencepiece_model(**FAIRSEQ))


def save_deberta_pieces(folder):
    names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    (folder / "spm.model").write_bytes(sentencepiece_model(pad_id=0, bos_id=1, eos_id=2, unk_id=3, **names))


def save_albert_pieces(folder):
    pieces = sentencepiece_model(unk_id=1, eos_id=-1, control_symbols="[CLS],[SEP],[MASK]")
    (folder / "spiece.model").write_bytes(pieces)


def save_llama_pieces(folder):
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model(model_type="bpe", **FAIRSEQ))
    for byte in range(256):
        proto.pieces.add(piece=f"<0x{byte:02X}>", type="BYTE")
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})


def save_marian_pieces(folder):
    from sentencepiece import SentencePieceProcessor

    pieces = {"▁Straße", "ß", "▁thefox"}
    for name, kind in [("source.spm", "unigram"), ("target.spm", "bpe")]:
        (folder / name).write_bytes(sentencepiece_model(model_type=kind, **FAIRSEQ))
        side = SentencePieceProcessor(str(folder / name))
        pieces.update(side.id_to_piece(id) for id in range(3, len(side)))
    ordered = ["</s>", "<unk>", ">>de<<", ">>fr<<", *sorted(pieces), "<pad>"]
    write_json(folder / "vocab.json", {piece: id for id, piece in enumerate(ordered)})


VOCABULARIES = {
    **dict.fromkeys(["bert", "distilbert", "electra"], save_word_pieces),
    "mpnet": save_mpnet_words,
    **dict.fromkeys(["roberta", "bart"], save_byte_pairs),
    **dict.fromkeys(["xlm-roberta", "camembert"], save_fairseq_pieces),
    "deberta-v2": save_deberta_pieces,
    "albert": save_albert_pieces,
    "t5": lambda folder: (folder / "spiece.model").write_bytes(sentencepiece_model()),
    "llama": save_llama_pieces,
    "marian": save_marian_pieces,
}
