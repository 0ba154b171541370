"""Each layout of tokenizer files, against AutoTokenizer."""

import pytest

from modelyard.errors import ModelError
from modelyard.preprocessors import TextPreprocessor, Tokenizer
from tests.encoder_checkpoints import save_word_pieces, sentencepiece_model, write_json
from tests.generation.helpers import edit_json

AWKWARD = [
    "",
    " ",
    "Hello there, quick fox!",
    "  two  spaces \n\n\ttab\r\n ",
    "no\u00a0break\u3000wide\u200bzero\x00null",
    "The <extra_id_0> jumps<extra_id_1>over <extra_id_99>.",
    "the end</s> and <pad> more</s>",
    "a [MASK] and[SEP] [unk]",
    "你好，世界。中国的首都<extra_id_0>。こんにちは",
    "ﬁ ½ Ｈｅｌｌｏ café cafe\u0301 😸",
    "the <sep> fox<sep>dog <new>the <hl> sea",
]
MT5_SENTINELS = ("▁<extra_id_1>", "▁<extra_id_0>")


def save_pieces(folder, model_type="t5", appended=(), **training):
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model(**training))
    for piece in appended:
        proto.pieces.add(piece=piece, score=0)
    (folder / "spiece.model").write_bytes(proto.SerializeToString())
    write_json(folder / "config.json", {"model_type": model_type})


def save_words(folder):
    save_word_pieces(folder)
    write_json(folder / "config.json", {"model_type": "bert"})


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def assert_same_tokens(folder, ours=None):
    ours, theirs = ours or Tokenizer(folder), auto_tokenizer(folder)
    expected = {text: theirs(text)["input_ids"] for text in AWKWARD}
    assert {text: ours.encode(text) for text in AWKWARD} == expected
    decoded = [
        theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) for ids in expected.values()
    ]
    assert [ours.decode(ids) for ids in expected.values()] == decoded


@pytest.mark.parametrize(
    ("pieces", "config"),
    [
        ({}, None),
        ({}, {"extra_ids": 2, "tokenizer_class": "T5Tokenizer"}),
        ({}, {"tokenizer_class": None}),
        ({}, {"extra_ids": 0, "additional_special_tokens": ["<hl>"]}),
        ({"normalization_rule_name": "identity"}, None),
        ({"model_type": "mt5", "appended": MT5_SENTINELS}, {"extra_ids": 0, "additional_special_tokens": None}),
        ({"model_type": "mt5", "appended": ("<extra_id_1>", "<extra_id_0>")}, {"extra_ids": 0}),
    ],
    ids=str,
)
def test_sentencepiece_alone_and_saved_again(tmp_path, pieces, config):
    save_pieces(tmp_path, **pieces)
    if config:
        write_json(tmp_path / "tokenizer_config.json", config)
    assert_same_tokens(tmp_path)
    auto_tokenizer(tmp_path).save_pretrained(tmp_path)
    assert_same_tokens(tmp_path)


def test_user_defined_symbols_split_as_in_sentencepiece(tmp_path):
    """transformers' releases disagree with each other on these."""
    from sentencepiece import SentencePieceProcessor

    save_pieces(tmp_path, user_defined_symbols="<sep>")
    expected = SentencePieceProcessor(str(tmp_path / "spiece.model")).encode(AWKWARD[-1], add_eos=True)
    assert Tokenizer(tmp_path).encode(AWKWARD[-1]) == expected


@pytest.mark.parametrize(
    "config",
    [{}, {"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}],
    ids=str,
)
@pytest.mark.parametrize("whole", [False, True], ids=["vocab.txt", "tokenizer.json"])
def test_word_pieces_follow_the_tokenizers_config(tmp_path, config, whole):
    save_words(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {})
    if whole:
        auto_tokenizer(tmp_path).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **config)
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("save", [save_pieces, save_words])
def test_tokens_that_an_old_fine_tune_added(tmp_path, save):
    save(tmp_path)
    size = len(auto_tokenizer(tmp_path))
    write_json(tmp_path / "added_tokens.json", {"<hl>": size + 1, "<new>": size})
    assert_same_tokens(tmp_path, TextPreprocessor.from_pretrained(tmp_path).tokenizer)
    assert Tokenizer(tmp_path).encode("<hl>", add_special_tokens=False) == [size + 1]


def test_an_old_tokenizer_json_that_names_no_class(tmp_path):
    from tokenizers import pre_tokenizers

    save_pieces(tmp_path)
    backend = auto_tokenizer(tmp_path).backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert_same_tokens(tmp_path)


@pytest.mark.parametrize("name", ["spiece.model", "vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs\nsize 12\n", b"\xff\xfe\x00"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=name):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("kept", [0.001, 0.5])
def test_a_cut_sentencepiece_file_is_refused(tmp_path, kept):
    whole = sentencepiece_model()
    (tmp_path / "spiece.model").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(ModelError, match=r"spiece\.model"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(("save", "kind"), [(save_pieces, "XLNetTokenizer"), (save_words, "BertJapaneseTokenizer")])
def test_a_class_with_rules_of_its_own_is_refused(tmp_path, save, kind):
    save(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": kind})
    with pytest.raises(ModelError, match=f"{kind} needs a tokenizer.json"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "wanted"), [("bert", "vocab.txt"), ("roberta", "merges.txt"), ("x", "spm.model")]
)
def test_a_folder_without_a_tokenizer_says_where_to_get_one(tmp_path, model_type, wanted):
    write_json(tmp_path / "config.json", {"model_type": model_type})
    with pytest.raises(ModelError, match=f"{wanted}.*trained from") as caught:
        Tokenizer(tmp_path)
    assert "save_pretrained" not in str(caught.value)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "t5", "gpt2", "xlm-roberta", "deberta-v2", "qwen2"])
def test_the_tokenizer_that_transformers_makes_from_nothing_is_refused(tmp_path, model_type):
    write_json(tmp_path / "config.json", {"model_type": model_type})
    auto_tokenizer(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="cannot be the model's tokenizer"):
        Tokenizer(tmp_path)


def test_a_vocabulary_may_be_far_smaller_than_the_models(tmp_path):
    save_words(tmp_path)
    edit_json(tmp_path / "config.json", vocab_size=30_522)
    assert_same_tokens(tmp_path)


@pytest.mark.real
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.parametrize("file", ["spiece.model", "tokenizer.json"])
def test_published_tokenizers(tmp_path, name, file):
    from huggingface_hub import hf_hub_download

    for each in (file, "config.json", "tokenizer_config.json"):
        (tmp_path / each).symlink_to(hf_hub_download(name, each))
    assert_same_tokens(tmp_path)
